"""Checked steps, in the forms that a write takes."""

from __future__ import annotations

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxreplay._src.base import AnyArray, PyTree, Shape
from jaxreplay._src.steps.schema import Schema


class Rows(NamedTuple):
    """The checked arguments of `add` or `extend`. All arrays have the same leading shape."""

    leaves: list[AnyArray]
    mask: AnyArray | None
    truncate: AnyArray | None
    priority: AnyArray | None
    # False for a masked-out row that is no step at all, whose flags end no episode. None: all are.
    is_step: AnyArray | None = None

    def leading_shape(self, schema: Schema) -> Shape:
        return self.leaves[0].shape[: self.leaves[0].ndim - schema.leaves[0].ndim]

    def with_both_axes(self, schema: Schema, num_envs: int) -> PyTree:
        """Reshapes the rows of `add` or `extend`, which may lack either axis, to `[T, E, ...]`."""
        lead = self.leading_shape(schema)
        chex.assert_tree_shape_prefix(self, lead)
        both = math.prod(lead) // num_envs, num_envs
        return jax.tree.map(lambda leaf: leaf.reshape(both + leaf.shape[len(lead) :]), self)


class Picked(NamedTuple):
    """Rows whose steps lie among others, from where the kernel can copy them without a gather."""

    choices: list[AnyArray]  # Each leaf, as `[N, ...]`.
    picks: AnyArray  # `[T, E]` int32: which of those is each step.
    options: Rows  # `[T, E]`, and without leaves.

    def rows(self) -> Rows:
        leaves = [jnp.take(leaf, self.picks, 0, mode="clip") for leaf in self.choices]
        return self.options._replace(leaves=list(leaves))
