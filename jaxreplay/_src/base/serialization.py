"""Lets `flax.serialization` write and read our pytrees, as parts of a user's train state."""

from collections.abc import Callable
from typing import Any

import flax.serialization
import jax


def register(cls: type, layout: Callable[[Any], int] | None = None) -> None:
    """`layout` gives a number that differs for values whose arrays mean different things."""

    def to_dict(value: Any) -> dict[str, Any]:
        pairs = jax.tree.leaves_with_path(value)
        named = {jax.tree_util.keystr(keys, simple=True, separator="."): x for keys, x in pairs}
        return named | ({} if layout is None else {"layout": layout(value)})

    def from_dict(target: Any, saved: Any) -> Any:
        if isinstance(saved, cls):  # Orbax has already rebuilt it, when Flax restores through it.
            return saved
        wanted = to_dict(target)
        if wanted.keys() != saved.keys() or (layout and wanted["layout"] != saved["layout"]):
            raise ValueError(
                f"The {cls.__name__} at {flax.serialization.current_path()} was written with other "
                "settings or fields, for another kind of device, or by another release of "
                "jaxreplay or JAX. Give a target that is built as it was. `jaxreplay.save` writes "
                "files that open anywhere."
            )
        treedef: Any = jax.tree.structure(target)
        return treedef.unflatten([saved[name] for name in wanted][: treedef.num_leaves])

    flax.serialization.register_serialization_state(cls, to_dict, from_dict, override=True)
