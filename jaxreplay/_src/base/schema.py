"""The structure of a step: its fields, their shapes, and which of them the buffer reads."""

import dataclasses
import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.settings import settings, static
from jaxreplay._src.base.types import PyTree, PyTreeDef

Path = tuple[str, ...]

FLAGS = ("terminated", "truncated")
_NAMES_FOR_ANY_END = ("done", "dones", "is_done", "last", "is_last")


@settings
class Fields:
    """The names of the top-level fields that the buffer reads.

    Termination and truncation are kept apart, since a time limit must not stop bootstrapping
    ([Pardo et al., 2018](https://arxiv.org/abs/1712.00378)).

    Attributes:
      obs: the observation.
      reward: the reward: a scalar, or an array for several agents or objectives.
      next_obs: the next observation. At an episode's end it must be the final observation, and not
        the one after the reset.
      terminated: the episode reached a terminal state. `None` if that never happens.
      truncated: the episode was cut short, as by a time limit, so values still bootstrap. `None` if
        that never happens.
    """

    _: dataclasses.KW_ONLY
    obs: str = static(default="obs")
    reward: str = static(default="reward")
    next_obs: str = static(default="next_obs")
    terminated: str | None = static(default="terminated")
    truncated: str | None = static(default="truncated")

    def __post_init__(self) -> None:
        roles: dict[str, str] = {}
        for role, name in vars(self).items():
            if name is None and role in FLAGS:
                continue
            if not isinstance(name, str):
                raise ValueError(f"Fields({role}=...) must be a field's name, got {name!r}.")
            if name in roles:
                raise ValueError(
                    f"Fields gives `{name}` two meanings, {roles[name]} and {role}. Name a "
                    "different field for each, or pass None for a flag that never occurs."
                )
            roles[name] = role


def path_of(keys: Sequence[object]) -> Path:
    """Turns a JAX key path into names, the same for dicts, named tuples and dataclasses."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def show(path: Path) -> str:
    return ".".join(path) or "the step"


def children(tree: PyTree) -> tuple[dict[str, PyTree], PyTreeDef]:
    """Returns the direct children of `tree` by name, and the treedef that joins them again."""
    # The root is the first node visited, and the only one that isn't a leaf here.
    visits = iter([False])
    pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda _: next(visits, True))
    return {"".join(path_of(keys)): child for keys, child in pairs}, treedef


def _leaf_spec(path: Path, leaf: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(leaf, "dtype"):
        leaf = np.asarray(leaf)
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == np.bool_):
        raise TypeError(
            f"`{show(path)}` must be an array of numbers or bools, got dtype {leaf.dtype}. "
            "Convert it, or leave it out of the step."
        )
    dtype = np.dtype(leaf.dtype)
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Schema:
    """Describes one step of one env. Internally, a step is a list in the order of `leaves`."""

    treedef: PyTreeDef
    paths: tuple[Path, ...]
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    fields: Fields

    @classmethod
    def of(cls, example: PyTree, fields: Fields) -> "Schema":
        pairs, treedef = jax.tree.flatten_with_path(example)
        if not pairs:
            raise ValueError("The example holds no arrays. Pass one step of one env.")
        paths = tuple(path_of(keys) for keys, _ in pairs)
        leaves = tuple(_leaf_spec(path_of(keys), leaf) for keys, leaf in pairs)
        schema = cls(treedef, paths, leaves, fields)
        schema._check_names()
        return schema

    def __repr__(self) -> str:
        return f"Schema({', '.join(map(show, self.paths))})"

    @functools.cached_property
    def numbered(self) -> dict[str, PyTree]:
        """Each top-level field, with its leaves replaced by their positions in `leaves`."""
        return children(self.treedef.unflatten(range(len(self.leaves))))[0]

    @functools.cached_property
    def flags(self) -> dict[str, str]:
        """Maps the name of each episode flag in the steps to `"terminated"` or `"truncated"`."""
        named = {getattr(self.fields, role): role for role in FLAGS}
        return {name: role for name, role in named.items() if name in self.numbered}

    @property
    def knows_episodes(self) -> bool:
        return len(self.flags) == sum(getattr(self.fields, role) is not None for role in FLAGS)

    def step(self, fields: dict[str, PyTree]) -> PyTree:
        """Builds the user's own pytree from its top-level fields."""
        treedef = children(self.treedef.unflatten(self.leaves))[1]
        return treedef.unflatten([fields[name] for name in self.numbered])

    def find(self, path: Path, wanted_by: str, fix: str = "") -> PyTree:
        """Returns the subtree of `numbered` at `path`, or raises if the steps lack that field."""
        options, node = self.numbered, None
        for depth, name in enumerate(path):
            if options.get(name) is None:
                known = [show((*path[:depth], option)) for option in options if option]
                close = difflib.get_close_matches(show(path[: depth + 1]), known, n=1)
                raise ValueError(
                    f"{wanted_by} needs the field `{show(path)}`, but the step has "
                    f"{', '.join(known) or 'no fields there'}. "
                    + (fix or (f"Did you mean `{close[0]}`?" if close else "Add it to the step."))
                )
            node = options[name]
            options = children(node)[0]
        return node

    def spec(self, numbered: PyTree) -> PyTree:
        return jax.tree.map(self.leaves.__getitem__, numbered)

    def require(self, role: str, wanted_by: str) -> PyTree:
        """Checks for the field with a `role` such as `"reward"`, and returns its spec."""
        fix = f'Add it, or give its name with `fields=Fields({role}="...")`.'
        if role in FLAGS:
            fix += (
                f" If episodes are never {role}, pass `Fields({role}=None)`. A `done` that "
                "includes time limits is not `terminated`: split it into the two flags."
            )
        return self.spec(self.find((getattr(self.fields, role),), wanted_by, fix))

    def require_flags(self, wanted_by: str) -> None:
        for role in FLAGS:
            if getattr(self.fields, role) is None:
                continue
            spec = self.require(role, wanted_by)
            if getattr(spec, "shape", None) != ():
                raise ValueError(
                    f"`{getattr(self.fields, role)}` must be a scalar, got "
                    f"{jax.tree.map(np.shape, spec)}. The example is one step of one env, "
                    "without an env axis, and an env has one flag for all its agents."
                )

    def likely_mistakes(self) -> Iterator[str]:
        """Yields a warning for each thing that is allowed, but is probably not meant."""
        done, truncated = self.fields.terminated, self.fields.truncated
        if done and truncated and done.lower() in _NAMES_FOR_ANY_END:
            yield (
                f"`{done}` is read as `terminated`. If it is also set at a time limit, as in Brax, "
                "those steps get a discount of 0 where they should bootstrap. Add "
                f"a field `terminated`, true where `{done}` is and `{truncated}` is not, and "
                f'pass `Fields(truncated="{truncated}")`.'
            )

    def _check_names(self) -> None:
        for role, name in vars(self.fields).items():
            if name not in (role, None):
                self.require(role, f"Fields({role}={name!r})")
        if self.flags:
            # If a step has only one of the two flags, the other is most likely misnamed.
            self.require_flags("A step with episode flags")
