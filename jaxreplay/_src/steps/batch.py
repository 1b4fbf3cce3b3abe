"""What `sample` and `get` return."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, ArrayLike, MeshAxes, PyTree, Scalar, pytree, static
from jaxreplay._src.base.display import Row, Summarized, array_type, known
from jaxreplay._src.steps.schema import path_of, show

# Attributes that a view doesn't fill are None. They are still annotated as arrays, so that typed
# code needn't rule out None for the view that it chose itself.
ABSENT: Any = None


class Lookback(NamedTuple):
    """What precedes the start in a batch's rows."""

    before: int
    width: int  # With the steps from the start on.
    is_stack: bool  # Whether only the observations have those steps.


@pytree
class Index:
    """Identifies items by their start. It means the same in any buffer fed the same steps.

    A buffer returns int32 `[B]` arrays here. To build one yourself, lists will do, and one int may
    stand for every row's `env`: `Index(env=0, t=[0, 1])`.

    Attributes:
      env: which env. It is 0 without an env axis, and -1 in an invalid row, which writes skip.
      t: how many steps that env had added before this one, modulo 2^32.
      source: only with a `Mixture`: the position of the row's buffer in its dict.
    """

    env: Array
    t: Array
    source: Array | None = None

    if TYPE_CHECKING:  # A buffer's own indices hold arrays, but users may build one from lists.

        def __init__(self, env: ArrayLike, t: ArrayLike, source: ArrayLike | None = None): ...


@pytree
class Batch(Summarized):
    """`B` items. The attributes that a view doesn't fill are `None`.

    Attributes:
      data: your own step pytree, with leading shape `[B]`, or `[B, L]` for sequences and episodes.
      index: where each item starts.
      valid: bool `[B]`, false where there was no item to return. Such a row has placeholder data,
        `index.env == -1`, and a `weight`, `probability` and `discount` of 0.
      probability: float32 `[B]`, the probability that one draw picks this item.
      weight: float32 `[B]`, the importance weight `(num_items * probability) ** -beta`, divided by
        the largest in the batch. It is 1 from `get`, `pop` and `epoch`, and with `Uniform` unless
        a `Sharded` buffer, a `Mixture` or `sample(env=)` applies a `beta`.
      episode: int32 `[B]`, which of its env's episodes the start is in, from 0. It is `None`
        if the steps have no episode flags.
      discount: float `[B]`, what to multiply the value of the next observation by (`Transitions`).
      next: a dict of the `next_fields` of the step after the n-step window, with leading shape
        `[B]`. With `Fields(next_obs=None)`, it has that step's `obs` too.
      has_next: bool `[B]`, false where the episode ended before that step, which is then zeros.
      mask: bool `[B, L]`, true on real steps and false on padding (`Sequences`, `Episodes`).
      first: bool `[B, L]`, true on an episode's first step (`Sequences`, `Episodes`).
      start: a dict of the `start_fields`, with leading shape `[B]` (`Sequences`).
      length: int32 `[B]`, the episode's true length, which may exceed `L` (`Episodes`).
    """

    data: PyTree
    index: Index
    valid: Array
    probability: Array
    weight: Array
    episode: Array = ABSENT
    discount: Array = ABSENT
    next: PyTree = None
    has_next: Array = ABSENT
    mask: Array = ABSENT
    first: Array = ABSENT
    start: PyTree = None
    length: Array = ABSENT
    _before: int = static(default=0)

    def __post_init__(self) -> None:
        # As a note and not a field, so that all indices have one pytree structure.
        if (before := self._before) and isinstance(self.index, Index):
            if self.mask is None:
                vars(self.index)["_history"] = Lookback(before, before + 1, is_stack=True)
            elif hasattr(self.mask, "shape"):
                width = math.prod(self.mask.shape[-1:])
                vars(self.index)["_history"] = Lookback(before, width, is_stack=False)

    def _summary(self) -> tuple[str, list[Row]]:
        valid = known(self.valid)
        title = "Batch" if valid is None else f"Batch: {valid.sum()} of {valid.size} rows valid"
        leaves = jax.tree_util.tree_leaves_with_path(self)
        return title, [(show(path_of(keys)), array_type(leaf)) for keys, leaf in leaves]


def with_notes_of(original: Index, index: Index) -> Index:
    """Gives a new `index` for the same items what is noted on `original` of how they were read."""
    vars(index).update(vars(original) | vars(index))
    return index


def history_of(index: object) -> Lookback | None:
    """Only a batch's own index knows it."""
    return getattr(index, "_history", None)


def importance_weights(
    probability: Array, valid: Array, beta: Scalar, mesh_axes: MeshAxes = None
) -> Array:
    """Returns `[B]` weights whose largest is 1. The number of items cancels out of that ratio."""
    probability = jnp.maximum(probability, jnp.finfo(jnp.float32).tiny)
    rarest = jnp.min(jnp.where(valid, probability, 1.0))
    if mesh_axes is not None:
        rarest = jax.lax.pmin(rarest, mesh_axes)
    # A CPU computes a power one number at a time, but vectorizes `exp` and `log`.
    log_ratio = jnp.log(rarest / jnp.minimum(probability, 1.0))
    return jnp.where(valid, jnp.exp(log_ratio * jnp.asarray(beta, jnp.float32)), 0.0)
