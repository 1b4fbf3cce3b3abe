"""What MkDocs needs to build the site from pages that are written to be read in the repository.

The README becomes the home page. Any other file outside `docs/` that a page links to is added to
the site under `repository/`, linked programs become pages, and the links are rewritten to match.
"""

import inspect
import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
DOCS, README = ROOT / "docs", ROOT / "README.md"

# The path in a relative Markdown link, without its anchor.
LINK = re.compile(r"(?<=\]\()(?![a-z]+:|/)[^)#\s]+(?=[#)])")


def site_path(path):
    """Where a file of the repository is in the site's sources."""
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix() + (".md" if path.suffix == ".py" else "")
    name = f"repository/{path.relative_to(ROOT).as_posix()}"
    return name if path.suffix in (".md", ".ipynb") else f"{name}.md"


def on_files(files, config):
    """Adds the README and the linked files: text as pages, and notebooks as downloads."""
    pending, seen = [README, *DOCS.rglob("*.md")], set()

    def rewritten(link, page):
        target = (page.parent / link).resolve()
        if not (target.is_file() and target.is_relative_to(ROOT)):
            return link  # MkDocs reports it as broken.
        pending.append(target)
        return Path(os.path.relpath(site_path(target), Path(site_path(page)).parent)).as_posix()

    def content_of(path):
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".md":
            return LINK.sub(lambda match: rewritten(match[0], path), text)
        if path.suffix == ".ipynb":
            return text
        return f"# `{path.relative_to(ROOT).as_posix()}`\n\n````{path.suffix[1:]}\n{text}````\n"

    while pending:
        path = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        file = files.get_file_from_path(site_path(path))
        if file is None:
            options = {"content": content_of(path), "inclusion": InclusionLevel.NOT_IN_NAV}
            files.append(File.generated(config, site_path(path), **options))
        elif file.is_documentation_page():
            file.content_string = content_of(path)
    return files


class ConstructorSignatures(griffe.Extension):
    """Shows the signatures of dataclasses made by jaxreplay's own decorators.

    Griffe reads the source, where these classes have no `__init__`, so this asks the real class.
    """

    def on_class_members(self, *, cls, **_):
        if "__init__" in cls.members or not cls.decorators:
            return
        parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
        for each in inspect.signature(griffe.dynamic_import(cls.path)).parameters.values():
            kind = griffe.ParameterKind(each.kind.description)
            default = None if each.default is each.empty else repr(each.default)
            if not each.name.startswith("_"):
                parameters.append(griffe.Parameter(each.name, kind=kind, default=default))
        init = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", init)
