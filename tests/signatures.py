"""Lists what the package offers. `python tests/signatures.py` prints it, for a release's record."""

import contextlib
import importlib
import inspect
import io
import json
import re
import sys
from unittest import mock

from jaxreplay._src.stateful.actors.handle import WriterHandle

MODULES = ["jaxreplay", "jaxreplay.datasets", "jaxreplay.plot"]
EXAMPLES = [f"jaxreplay.examples.{name}" for name in ("dqn", "sac", "recurrent", "actors")]


def parameters(function):
    """Each as `name` or `name=default`, after a `*` if it can only be given by name."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        stars = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if not parameter.name.startswith("_"):
            listed.append(stars.get(parameter.kind.name, "") + parameter.name + default)
    return listed


def members(cls):
    fields = getattr(cls, "__dataclass_fields__", ())
    for name in [*dir(cls), *fields]:
        if not name.startswith("_"):
            member = getattr(cls, name, None)
            yield name, parameters(member) if inspect.isroutine(member) else []


def flags(module):
    with (
        mock.patch.object(sys, "argv", [module, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as usage,
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(module).main()
    return sorted(set(re.findall(r"--[\w-]+", usage.getvalue())))


def offered():
    found = {f"{module} {flag}": [] for module in EXAMPLES for flag in flags(module)}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) and name != "State" else []
            # Attributes of views, samplers and codecs are not API.
            if name in ("Archive", "Batch", "Buffer", "Index", "Mixture", "Sharded", "Stateful"):
                found |= {f"{path}.{member}": listed for member, listed in members(value)}
    return found | {f"Stateful.writer().{name}": listed for name, listed in members(WriterHandle)}


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(listed)}" for name, listed in offered().items())
    print("{\n" + ",\n".join(lines) + "\n}")
