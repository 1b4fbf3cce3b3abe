site_name: jaxreplay
site_description: Replay buffers for reinforcement learning, native to JAX

nav:
  - Home: index.md # The README: see docs/hooks.py.
  - concepts.md
  - Recipes:
      - All recipes: recipes/index.md
      - Inputs and targets: recipes/targets.md
      - Choosing what to replay: recipes/sampling.md
      - Choosing what to keep: recipes/storing.md
  - guides/python-loops.md
  - guides/datasets.md
  - internals/dataset-formats.md
  - loaders.md
  - guides/archives.md
  - guides/memory.md
  - guides/actors.md
  - internals/benchmarks.md
  - guides/plots.md
  - guides/migrating.md
  - guides/troubleshooting.md
  - limits.md
  - api.md
  - reference.md
  - Changelog: repository/CHANGELOG.md
  - Contributing: repository/CONTRIBUTING.md
  - internals/architecture.md

hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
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
