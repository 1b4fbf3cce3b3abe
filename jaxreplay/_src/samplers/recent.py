"""The sampler that favours new items.

It descends a sum tree as `Prioritized` does, since one float32 can't tell a million items apart.
Below the envs no tree is stored, because each node's mass is a geometric series.
"""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array, Scalar
from jaxreplay._src.base.arrays import arange, take
from jaxreplay._src.base.settings import settings, traceable
from jaxreplay._src.compute import draws
from jaxreplay._src.rings import Items, Position
from jaxreplay._src.samplers.base import Draw, Sampler
from jaxreplay._src.samplers.sum_tree import empty_tree
from jaxreplay._src.samplers.sum_tree.beam import Beam
from jaxreplay._src.samplers.sum_tree.rows import step_down, to_entry

_MOST_HALVINGS = 126  # A float32 is then zero.
_BITS = 2  # Each node has 4 children. With more, the numbers of the leaves could pass 32 bits.


@settings
class Recent(Sampler):
    """Favours new items: an item's mass halves for every `half_life` newer items in its env.

        mass = 0.5 ** (newer items / half_life)

    It keeps no state, so `half_life` may change from one call to the next, and priorities are
    accepted and ignored.

    Attributes:
      half_life: a number of items, above 0.
      beta: the importance-sampling exponent. By default, the bias is not corrected.

    Examples:
      >>> buffer = jaxreplay.Buffer(100, sampler=jaxreplay.Recent(half_life=1))
      >>> state = buffer.extend(buffer.init(0), [7, 8, 9])
      >>> batch = buffer.get(state, jaxreplay.Index(env=0, t=[0, 1, 2]))
      >>> (7 * batch.probability).round(3).tolist()
      [1.0, 2.0, 4.0]
    """

    half_life: Scalar = traceable()
    _: dataclasses.KW_ONLY
    beta: Scalar = traceable(default=0.0)

    _saved_as = "Recent"

    def __post_init__(self) -> None:
        if not isinstance(self.half_life, jax.core.Tracer) and not np.all(self.half_life):
            raise ValueError("`half_life` must be above 0. For the newest items, pass `last=1`.")

    def most_distinct(self, num_envs: int) -> float:
        """How many items have a mass above zero, however many there are."""
        return num_envs * float(np.ceil(_MOST_HALVINGS * float(np.min(self.half_life))))

    def _mass(self, newer: Array | int, number: Array | int = 1) -> Array:
        """Returns the mass of `number` consecutive items, which have so many `newer` ones."""
        # Beyond these bounds no mass changes, and a traced 0 or infinity would give NaN.
        decay = -math.log(2) / jnp.clip(jnp.asarray(self.half_life, jnp.float32), 2.0**-7, 2.0**60)
        start, length = (decay * jnp.asarray(x, jnp.float32) for x in (newer, number))
        return jnp.exp(start) * (jnp.expm1(length) / jnp.expm1(decay))

    def total(self, state: None, items: Items) -> Array:
        return self._mass(0, items.counts).sum()

    def probability(self, state: None, items: Items, at: Position) -> Array:
        return self._mass(jnp.maximum(items.newer(at), 0)) / jnp.maximum(self.total(None, items), 1)

    def draw(self, state: None, items: Items, key: Array, size: int, replace: bool) -> Draw:
        ring, counts = items.ring, items.counts
        platform, depth = ring.platform, -(-(ring.length - 1).bit_length() // _BITS)

        def located(node: Array, height: Array | int) -> tuple[Array, Array]:
            """Returns each node's env, and how many items are newer than all of its own."""
            leaf, bits = node << _BITS * height, jnp.int32(_BITS * depth)
            env = jnp.minimum(lax.shift_right_logical(leaf, bits), ring.num_envs - 1)
            return env, leaf & ((1 << bits) - 1)

        def descend(level: Array, beam: Beam) -> Beam:
            height, children = depth - 1 - level, (beam.node[:, None] << _BITS) + child[None]
            env, newer = located(children, height)
            masses = self._mass(newer, jnp.clip(take(counts, env) - newer, 0, 1 << _BITS * height))
            if not replace:
                return beam.children(to_entry(masses), seed, level, platform)
            chosen = step_down(masses, draws.word(seed, level), [])[0]
            return beam._replace(node=platform.computed_once((beam.node << _BITS) + chosen))

        child, envs = arange(1 << _BITS), empty_tree(ring.num_envs, platform)
        leaves = jnp.pad(self._mass(0, counts), (0, envs.leaves.size - ring.num_envs))
        envs = envs.with_leaves(to_entry(leaves).reshape(envs.leaves.shape))
        env_seed, seed = jnp.split(draws.seeds(key, 2 * size), 2, axis=1)
        if replace:
            beam = Beam(*envs.draw(env_seed, None), jnp.zeros(size, jnp.float32))
        else:
            beam = envs.draw_distinct(env_seed)
            beam = beam._replace(time=jnp.where(beam.mass > 0, beam.time, jnp.inf))
        beam = platform.repeat(depth, descend, beam, (counts, seed))
        env, newer = located(jnp.where(valid := beam.mass > 0, beam.node, 0), 0)
        at = ring.at(env, items.age(env, take(counts, env) - 1 - newer))
        return Draw(at, valid, self.probability(None, items, at), None if replace else beam.time)
