"""Lets `flax.serialization` save our pytrees inside a user's train state, if Flax is installed."""

import importlib.util

import jax

from jaxreplay._src.base.jax_internals import key_name
from jaxreplay._src.base.types import PyTree, PyTreeDef

_HAS_FLAX = importlib.util.find_spec("flax") is not None


def register(cls: type) -> None:
    if not _HAS_FLAX:
        return
    import flax.serialization

    def to_dict(value: PyTree) -> dict[str, PyTree]:
        pairs = jax.tree_util.tree_leaves_with_path(value)
        return {".".join(map(key_name, keys)): x for keys, x in pairs}

    def from_dict(target: PyTree, saved: PyTree) -> PyTree:
        # When Flax restores through Orbax, Orbax has already rebuilt it.
        if isinstance(saved, cls):
            return saved
        wanted = to_dict(target)
        if wanted.keys() != saved.keys():
            raise ValueError(
                f"The {cls.__name__} at {flax.serialization.current_path()} was written with other "
                "settings or fields, for another kind of device, or by another release of "
                "jaxreplay. Give a target that is built as it was. `jaxreplay.save` writes files "
                "that open anywhere."
            )
        treedef: PyTreeDef = jax.tree.structure(target)
        return treedef.unflatten([saved[name] for name in wanted])

    flax.serialization.register_serialization_state(cls, to_dict, from_dict, override=True)
