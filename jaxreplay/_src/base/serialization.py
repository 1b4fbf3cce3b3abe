"""Lets `flax.serialization` save our pytrees inside a user's train state, if Flax is installed."""

import importlib.util
from collections.abc import Callable

import jax

from jaxreplay._src.base.jax_internals import key_name
from jaxreplay._src.base.types import PyTree, PyTreeDef

_HAS_FLAX = importlib.util.find_spec("flax") is not None


def register(cls: type, layout: Callable[[PyTree], int] | None = None) -> None:
    """`layout` returns a hash, which must match between the saved value and the target."""
    if not _HAS_FLAX:
        return
    import flax.serialization

    def to_dict(value: PyTree) -> dict[str, PyTree]:
        pairs = jax.tree_util.tree_leaves_with_path(value)
        named = {".".join(map(key_name, keys)): x for keys, x in pairs}
        return named | ({} if layout is None else {"layout": layout(value)})

    def from_dict(target: PyTree, saved: PyTree) -> PyTree:
        # When Flax restores through Orbax, Orbax has already rebuilt it.
        if isinstance(saved, cls):
            return saved
        wanted = to_dict(target)
        if wanted.keys() != saved.keys() or (layout and wanted["layout"] != saved["layout"]):
            raise ValueError(
                f"The {cls.__name__} at {flax.serialization.current_path()} was written with other "
                "settings or fields, for another kind of device, or by another release of "
                "jaxreplay or JAX. Give a target that is built as it was. `jaxreplay.save` writes "
                "files that open anywhere."
            )
        treedef: PyTreeDef = jax.tree.structure(target)
        return treedef.unflatten([saved[name] for name in wanted][: treedef.num_leaves])

    flax.serialization.register_serialization_state(cls, to_dict, from_dict, override=True)
