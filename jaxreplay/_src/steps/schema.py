"""The structure of a step: its fields, their shapes, and which of them the buffer reads."""

import dataclasses
import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, PyTree, Shape
from jaxreplay._src.base.arrays import is_key, value_range
from jaxreplay._src.base.display import array_type
from jaxreplay._src.base.jax_internals import inputs_used, key_name
from jaxreplay._src.base.types import PyTreeDef
from jaxreplay._src.steps.fields import FLAGS, Fields, functions_of, names_of

Path = tuple[str, ...]


def path_of(keys: Sequence[object]) -> Path:
    """Turns a JAX key path into names, the same for dicts, named tuples and dataclasses."""
    return tuple(map(key_name, keys))


@functools.cache
def show(path: Path) -> str:
    return ".".join(path) or "the step"


def children(tree: PyTree) -> tuple[dict[str, PyTree], PyTreeDef]:
    """Returns the direct children of `tree` by name, and the treedef that joins them again."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, lambda node: node is not tree)
    return {"".join(path_of(keys)): child for keys, child in pairs}, treedef


def _leaf_spec(path: Path, leaf: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(leaf, "dtype"):
        leaf = np.asarray(leaf)
    if is_key(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == np.bool_):
        raise TypeError(
            f"`{show(path)}` must be an array of numbers or bools, got dtype {leaf.dtype}. "
            "Convert it, or leave it out of the step."
        )
    dtype = np.dtype(leaf.dtype)
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(dtype))


def _scalars_that_fit(dtype: np.dtype | None) -> dict[type, tuple[float, float]]:
    """The range in which each type of scalar is stored by NumPy just as `inputs` would."""
    if not isinstance(dtype, np.dtype) or (dtype.kind not in "biu" and dtype.char not in "fd"):
        return {}
    types: list[type] = [dtype.type, bool, np.bool_]
    if dtype.kind == "f":
        types += [float, np.float64]
    elif dtype.kind != "b":
        types += [int, np.int64] if dtype.itemsize >= 4 else [int]
    return dict.fromkeys(types, value_range(dtype))


@dataclasses.dataclass(frozen=True)
class Schema:
    """Describes one step of one env. Internally, a step is a list in the order of `leaves`."""

    treedef: PyTreeDef
    paths: tuple[Path, ...]
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    fields: Fields

    @classmethod
    def of(cls, example: PyTree, fields: Fields) -> "Schema":
        pairs, treedef = jax.tree_util.tree_flatten_with_path(example)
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
        named = names_of(self.fields).items()
        return {name: role for role, name in named if role in FLAGS and name in self.numbered}

    @functools.cached_property
    def accepted_as_is(self) -> list[tuple[int, Shape, Any, dict[type, tuple[float, float]]]]:
        """Each leaf's number and shape, and the dtype and scalars that need no converting."""
        flags, found = jax.tree.leaves([self.numbered[name] for name in self.flags]), []
        for i, leaf in enumerate(self.leaves):
            dtype = None if i in flags and leaf.dtype != np.bool_ else leaf.dtype
            found.append((i, leaf.shape, dtype, {} if leaf.shape else _scalars_that_fit(dtype)))
        return found

    @property
    def knows_episodes(self) -> bool:
        return all(
            name in self.flags for role, name in names_of(self.fields).items() if role in FLAGS
        )

    def computed_flag(self, role: str, leaves: Sequence[Array]) -> Array:
        """Calls the function that gives a flag, on the leaves of one step."""
        try:
            result = functions_of(self.fields)[role](self.treedef.unflatten(leaves))
            flag = jnp.logical_not(jnp.logical_not(result))  # Unlike `astype`, refuses a None.
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"Fields({role}=...) failed on a step with {', '.join(map(show, self.paths))}: "
                f"{type(error).__name__}: {reason}\nIt gets one step, as JAX arrays, and must "
                "return a scalar. Write `&`, `|` and `~` for `and`, `or` and `not`, and turn a "
                "number into a flag with `!= 0`."
            ) from error
        if flag.shape:
            raise ValueError(
                f"Fields({role}=...) must return a scalar, got shape {flag.shape}. It gets one "
                "step of one env, and an env has one flag for all its agents: use `.all()`."
            )
        return flag

    @functools.cached_property
    def read_for_flags(self) -> frozenset[int]:
        """The numbers of the leaves that the flags' functions read."""
        functions = (
            functools.partial(self.computed_flag, role) for role in functions_of(self.fields)
        )
        return frozenset().union(*(inputs_used(function, self.leaves) for function in functions))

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
        if role == "next_obs":
            fix += " To use the following step's observation, pass `Fields(next_obs=None)`."
        if role in FLAGS:
            fix += (
                f" If episodes are never {role}, pass `Fields({role}=None)`. A `done` that "
                "includes time limits is not `terminated`: give it as a function of the step."
            )
        return self.spec(self.find((getattr(self.fields, role),), wanted_by, fix))

    def require_flags(self, wanted_by: str) -> None:
        for role in FLAGS:
            if (name := names_of(self.fields).get(role)) is None:
                continue
            spec = self.require(role, wanted_by)
            if getattr(spec, "shape", None) != ():
                raise ValueError(
                    f"`{name}` must be a scalar, got "
                    f"{jax.tree.map(np.shape, spec)}. The example is one step of one env, "
                    "without an env axis. If each agent has a flag, pass a function: "
                    f"`Fields({role}=lambda step: {self.access(name)}.all())`."
                )

    def access(self, *path: str) -> str:
        """Returns the code that reads a field from `step`, for messages."""
        code, node = "step", self.treedef.unflatten(self.leaves)
        for name in path:
            by_position = f"[{name}]" if name.isdigit() else f".{name}"
            code += f'["{name}"]' if isinstance(node, Mapping) else by_position
            node = children(node)[0][name]
        return code

    def _check_names(self) -> None:
        for role, name in names_of(self.fields).items():
            if name != role or role == "discount":
                self.require(role, f"Fields({role}={name!r})")
        for role in functions_of(self.fields):
            jax.eval_shape(functools.partial(self.computed_flag, role), self.leaves)
        if self.flags or functions_of(self.fields):
            # If a step has only one of the two flags, the other is most likely misnamed.
            self.require_flags("A step with episode flags")
        if self.fields.discount is not None:
            spec = self.spec(self.numbered[self.fields.discount])
            if getattr(spec, "shape", None) != () or jnp.issubdtype(
                spec.dtype, jnp.complexfloating
            ):
                raise ValueError(
                    f"`{self.fields.discount}` must be a real scalar, got "
                    f"{jax.tree.map(array_type, spec)}. A step has one discount for all its "
                    "rewards: add a field that holds it, and name that one in `Fields(discount=)`."
                )
