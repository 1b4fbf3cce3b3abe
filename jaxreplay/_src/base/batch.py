"""What a buffer hands back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.display import Row, Summarized, form, known
from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.base.settings import pytree
from jaxreplay._src.base.types import PyTree, Scalar


@pytree
class Index:
    """Names items by their first step. It means the same in any buffer fed the same steps.

    Attributes:
      env: int32 `[B]`. 0 without an env axis, and -1 on an invalid row, which every write skips.
      t: int32 `[B]`, how many steps that env had taken in before this one, modulo 2^32.
      source: int32 `[B]` from a `Mixture`: the position of the row's buffer in its dict.
    """

    env: jax.Array
    t: jax.Array
    source: jax.Array | None = None


@pytree
class Batch(Summarized):
    """`B` items. The attributes that a view doesn't fill are `None`.

    Attributes:
      data: your own step pytree, led by `[B]`, or by `[B, L]` for sequences and episodes.
      index: where each item starts.
      valid: bool `[B]`, false where there was nothing to draw or get. Such a row holds
        harmless filler, zero `weight`, `probability` and `discount`, and `index.env == -1`.
      probability: float32 `[B]`, the chance that one draw gives this item.
      weight: float32 `[B]`, `(num_items * probability) ** -beta` over the batch's largest.
      episode: int32 `[B]`, the number of the first step's episode within its env, from 0.
      discount: float `[B]`, what to multiply the value of `next_obs` by (`Transitions`).
      next: a dict of the `next_fields`, led by `[B]`, from the step after the window.
      has_next: bool `[B]`, false where the episode ended before that step.
      mask: bool `[B, L]`, true on real steps and false on padding (`Sequences`, `Episodes`).
      first: bool `[B, L]`, true on an episode's first step (`Sequences`, `Episodes`).
      start: a dict of the `start_fields`, led by `[B]` (`Sequences`).
      length: int32 `[B]`, the episode's true length, which may exceed `L` (`Episodes`).
    """

    data: PyTree
    index: Index
    valid: jax.Array
    probability: jax.Array
    weight: jax.Array
    # `Any`, so that typed code needn't rule out `None` for the view that it chose itself.
    episode: Any = None
    discount: Any = None
    next: Any = None
    has_next: Any = None
    mask: Any = None
    first: Any = None
    start: Any = None
    length: Any = None

    def _summary(self) -> tuple[str, list[Row]]:
        valid = known(self.valid)
        title = (
            "Batch"
            if valid is None
            else f"Batch: {np.count_nonzero(valid)} of {valid.size} rows valid"
        )
        return title, [
            (show(path_of(keys)), form(leaf)) for keys, leaf in jax.tree.leaves_with_path(self)
        ]


def importance_weights(
    probability: jax.Array, valid: jax.Array, beta: Scalar, axis_name: Any = None
) -> jax.Array:
    """`[B]` weights, the largest of which is 1. The number of items cancels out of the ratio."""
    probability = jnp.maximum(probability, jnp.finfo(jnp.float32).tiny)
    rarest = jnp.min(jnp.where(valid, probability, 1.0))
    if axis_name is not None:
        rarest = jax.lax.pmin(rarest, axis_name)
    # A CPU takes a power one number at a time, but `exp` and `log` many at once.
    log_ratio = jnp.log(rarest / jnp.minimum(probability, 1.0))
    return jnp.where(valid, jnp.exp(log_ratio * jnp.asarray(beta, jnp.float32)), 0.0)
