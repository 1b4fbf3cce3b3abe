site_name: jaxreplay
site_description: Replay buffers for reinforcement learning, native to JAX

nav:
  - Home: index.md # The README: see docs/hooks.py.
  - Tutorial: tutorial.md
  - concepts.md
  - Guides:
      - guides/steps.md
      - guides/sampling.md
      - guides/python-loops.md
      - guides/actors.md
      - guides/ray.md
      - guides/checkpoints.md
      - guides/archives.md
      - guides/datasets.md
      - guides/memory.md
      - guides/devices.md
      - guides/native-kernel.md
      - guides/plots.md
      - guides/troubleshooting.md
      - guides/migrating.md
  - Recipes:
      - All recipes: recipes/index.md
      - Inputs and targets: recipes/targets.md
      - Choosing what to replay: recipes/sampling.md
      - Choosing what to keep: recipes/storing.md
  - reference.md
  - limits.md
  - Changelog: repository/CHANGELOG.md
  - Internals:
      - internals/architecture.md
      - internals/file-formats.md
      - internals/dataset-formats.md
      - internals/benchmarks.md
      - Contributing: repository/CONTRIBUTING.md

hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jaxreplay]
use_directory_urls: false # So that the built pages also open without a server.

validation: # With --strict, each warning fails the build.
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would need the network.
  features: [content.code.copy, navigation.footer, toc.follow]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:ConstructorSignatures"]
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_"]
            heading_level: 3
            members: false # docs/reference.md names the classes whose methods are public.
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            summary: {functions: true}
