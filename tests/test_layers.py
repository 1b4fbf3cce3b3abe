"""The rules that keep the source in layers. `docs/internals/architecture.md` explains them."""

import ast
import collections
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "jaxreplay/_src"
# From the bottom up. Folders on one line may not import each other.
LAYERS = [
    ["base"],
    ["compute"],
    ["kernel"],
    ["steps"],
    ["rings"],
    ["storage"],
    ["views", "samplers", "codecs"],
    ["buffer"],
    ["mixture"],
    ["host"],
    ["checkpoint", "archive", "find_copies"],
    ["stateful"],
    ["datasets"],
    ["plot", "orbax", "ray"],
]
HEIGHT = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}
FILES = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.glob("*/**/*.py")}


def imported(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "jaxreplay.relative" if node.level else node.module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(folder, text):
    allowed = [name for name in HEIGHT if name == folder or HEIGHT[name] < HEIGHT[folder]]
    prefixes = tuple(f"jaxreplay._src.{name}." for name in allowed)
    ours = (name for name in imported(text) if name.split(".")[0] == "jaxreplay")
    return [name for name in ours if not name.startswith(prefixes)]


def private_attributes(text):
    """Those that a file uses, but that none of its classes defines or inherits."""
    return {
        node.attr
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in ("_replace", "_fields")  # These are a named tuple's API.
        and getattr(node.value, "id", None) not in ("self", "cls")
        and f"self.{node.attr}" not in text
        and f"def {node.attr}(" not in text
        and f"\n    {node.attr}: " not in text  # A dataclass's field.
    }


def test_every_module_is_in_a_layer():
    assert {name.split("/")[0] for name in FILES} == set(HEIGHT)
    assert [path.name for path in SOURCE.glob("*.py")] == ["__init__.py"]


def test_imports_point_down():
    found = {name: upward_imports(name.split("/")[0], text) for name, text in FILES.items()}
    assert {name: imports for name, imports in found.items() if imports} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from jaxreplay._src.buffer import State",
        "from jaxreplay._src import samplers",
        "import jaxreplay",
        "def f():\n    from ..buffer import state",
    ],
)
def test_an_import_up_or_sideways_is_noticed(line):
    assert upward_imports("views", "from jaxreplay._src.rings import Ring") == []
    assert len(upward_imports("views", line)) == 1


def test_no_file_reaches_into_anothers_private_attributes():
    assert private_attributes("buffer._engine") == {"_engine"}
    found = {name: private_attributes(text) for name, text in FILES.items()}
    assert {name: attributes for name, attributes in found.items() if attributes} == {}


def test_no_name_of_a_class_or_a_type_means_two_things():
    names = collections.Counter()
    for text in FILES.values():
        for node in ast.parse(text).body:
            is_alias = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            name = node.targets[0].id if is_alias else getattr(node, "name", "")
            names[name.lstrip("_")] += bool(re.match("_?[A-Z].*[a-z]", name))
    assert names["Buffer"] == names["PyTree"] == 1
    assert [name for name, number in names.items() if number > 1] == []


def test_states_are_packed_only_around_compiled_programs():
    found = {name for name, text in FILES.items() if re.search(r"\.unpacked\(", text)}
    assert found == {"buffer/operations.py", "stateful/programs.py"}
