"""The sampler that draws items in proportion to their priority mass.

Each slot has one leaf of the sum tree. A drawable item's leaf is its mass. A priority given for a
step that is not drawable yet waits in its leaf, held back by the sign bit. Other leaves are zero.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxreplay._src.base import draws
from jaxreplay._src.base.arrays import INT32_MAX, arange, count, int32, take
from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.settings import boolean, normalize, pytree, real_number, settings, static
from jaxreplay._src.base.types import Scalar
from jaxreplay._src.rings.items import Items
from jaxreplay._src.rings.ring import Position, Ring, WritePlan
from jaxreplay._src.rings.starts import CompletedStarts
from jaxreplay._src.samplers.base import Draw, Sampler
from jaxreplay._src.samplers.return_priority import ReturnPriority
from jaxreplay._src.samplers.sum_tree import empty_tree
from jaxreplay._src.samplers.sum_tree.base import SumTree
from jaxreplay._src.samplers.sum_tree.rows import HELD_BACK, to_entry, to_mass
from jaxreplay._src.storage.storage import StoredSteps

# With this much in each of the most slots a buffer can have, 2^30, the total is still finite.
MAX_MASS = 2.0**96


@pytree
class Masses:
    tree: SumTree
    largest: jax.Array  # The largest priority accepted so far, and at least 1.
    alpha: jax.Array
    eps: jax.Array
    axis_name: Any = static()  # The mesh axes over which `largest` is shared, if any.

    def largest_of(self, priority: jax.Array, accepted: jax.Array) -> jax.Array:
        """The largest accepted priority along the last axis, and on any device."""
        largest = jnp.where(accepted, jnp.abs(priority), 0).max(-1)
        return largest if self.axis_name is None else jax.lax.pmax(largest, self.axis_name)

    def entry(self, priority: jax.Array) -> jax.Array:
        mass = (jnp.abs(priority) + self.eps) ** self.alpha
        return to_entry(jnp.minimum(mass, MAX_MASS))


def _leaf(ring: Ring, at: Position) -> jax.Array:
    return at.env * ring.length + at.slot


def _one_in_each_block(ring: Ring, run: jax.Array) -> jax.Array:
    """Fewer leaves with the same ancestors, for `[N, E]` leaves of neighbouring steps.

    A block that the run crosses whole has one of the evenly spaced leaves. Any other has an end
    of the run, or an end of the ring.
    """
    ring_ends = arange(ring.num_envs)[None] * ring.length + arange(2)[:, None] * (ring.length - 1)
    fewer = jnp.concatenate([run[:: ring.platform.leaf_block], run[-1:], ring_ends])
    return fewer if len(fewer) < len(run) else run


def _share(mass: jax.Array, tree: SumTree) -> jax.Array:
    return mass / jnp.where(tree.total > 0, tree.total, 1)


@settings
class Prioritized(Sampler):
    """Prioritized replay (Schaul et al., 2016). A TD error can be passed as the priority.

        mass = (abs(priority) + eps)**alpha
        probability = mass / total mass
        weight = (num_items * probability)**-beta / the largest such value in the batch

    Probabilities don't drift, however long the run, and an item of mass zero is never drawn.

    Attributes:
      alpha: how much priorities matter, from 0 for not at all. It is fixed by `init`.
      beta: how much of the bias the weights undo, 1 for all of it. `sample` can override it.
      eps: keeps an item of priority zero drawable. It is fixed by `init`.
      initial: the priority of an item that has been given none when it becomes drawable: `"max"`
        for the largest accepted so far (at least 1), a number, or a `ReturnPriority`.
      stratified: whether each row of a batch comes from its own equal part of the total mass.
        Rows are reordered so that any slice of the batch is still a fair sample.

    >>> buffer = jaxreplay.Buffer(100, sampler=jaxreplay.Prioritized(1.0, eps=0.0))
    >>> state = buffer.extend(buffer.init({"x": 0}), {"x": [7, 8]}, priority=[1.0, -3.0])
    >>> buffer.get(state, jaxreplay.Index(env=0, t=[0, 1])).probability.tolist()
    [0.25, 0.75]
    """

    alpha: Scalar = 0.6
    _: dataclasses.KW_ONLY
    beta: Scalar = 0.4
    eps: Scalar = 1e-6
    initial: Literal["max"] | Scalar | ReturnPriority = "max"
    stratified: bool = static(default=False)

    uses_priorities = True

    def __post_init__(self) -> None:
        floats = {name: real_number(name, getattr(self, name)) for name in ("alpha", "beta", "eps")}
        normalize(self, stratified=boolean("stratified", self.stratified), **floats)
        if not isinstance(self.initial, str | ReturnPriority):
            normalize(self, initial=real_number("initial", self.initial))
        elif isinstance(self.initial, str) and self.initial != "max":
            raise ValueError(
                f'`initial` must be "max", a number or a `ReturnPriority`, got {self.initial!r}.'
            )

    @property
    def default_beta(self) -> Scalar:
        return self.beta

    def check(self, schema: Schema) -> None:
        if isinstance(self.initial, ReturnPriority):
            self.initial.check(schema)

    def check_window(self, window: int) -> None:
        if isinstance(self.initial, ReturnPriority) and self.initial.n_step > window:
            raise ValueError(
                f"ReturnPriority sums {self.initial.n_step} steps, but the view's window has "
                f"{window}. Lower its `n_step`, or use a view with a longer window."
            )

    def init(self, ring: Ring, axis_name: Any) -> Masses:
        alpha, eps = (jnp.asarray(x, jnp.float32) for x in (self.alpha, self.eps))
        tree = empty_tree(ring.num_envs * ring.length, ring.platform)
        return Masses(tree, jnp.float32(1), alpha, eps, axis_name)

    def admit(
        self,
        masses: Masses,
        steps: StoredSteps,
        write: WritePlan,
        completed: CompletedStarts,
        priority: jax.Array | None,
    ) -> tuple[Masses, jax.Array | int]:
        ring, tree, changed = write.after, masses.tree, []
        if most := steps.storage.most_evicted_early(write.num_rows):
            left = ring.each_env(ring.size[None] + arange(1, most + 1)[:, None])
            tree = tree.set(_leaf(ring, left), 0, left.age <= ring.length)
            changed.append(_one_in_each_block(ring, _leaf(ring, left)))

        given = jnp.zeros_like(write.offset)
        largest = jnp.broadcast_to(masses.largest, (write.num_rows,))
        rejected: jax.Array | int = 0
        if priority is not None:
            accepted = write.keep & jnp.isfinite(priority)
            rejected = count(write.keep & ~accepted)
            given = jnp.where(accepted, masses.entry(priority) + HELD_BACK, 0)
            largest = jnp.maximum(
                largest, ring.platform.running_max(masses.largest_of(priority, accepted))
            )
        new = _leaf(ring, write.at(write.offset))
        at = write.at(completed.offset)
        leaf, mask = _leaf(ring, at), completed.mask
        if completed.covers_write:
            earlier = len(leaf) - write.num_rows
            waiting = jnp.concatenate([tree.entries(leaf[:earlier]), given])
            mask = jnp.concatenate([mask[:earlier], write.stored])
        else:
            tree = tree.set(new, given, write.stored)
            waiting = tree.entries(leaf)
            changed.append(_one_in_each_block(ring, new))
        # Or a GPU might read these in the kernel that writes the leaves, and so need a copy.
        waiting = ring.platform.computed_once(waiting)
        if isinstance(self.initial, ReturnPriority):
            oldest = None if completed.look_back is None else completed.look_back + write.num_rows
            initial = self.initial.of(steps, at, oldest)
            rejected += count(completed.mask & (waiting >= 0) & jnp.isnan(initial))
            entry = masses.entry(jnp.where(jnp.isnan(initial), 1.0, initial))
        elif isinstance(self.initial, str):
            entry = (
                take(masses.entry(largest), completed.row)
                if priority is not None
                else masses.entry(masses.largest)
            )
        else:
            entry = masses.entry(jnp.asarray(self.initial, jnp.float32))
        entry = jnp.where(waiting < 0, waiting & INT32_MAX, entry)
        tree = tree.set(leaf, jnp.where(completed.mask, entry, waiting), mask)
        changed.append(_one_in_each_block(ring, leaf) if completed.is_run else leaf)
        tree = tree.refresh(jnp.concatenate(changed))
        return dataclasses.replace(masses, tree=tree, largest=largest[-1]), rejected

    def remove(self, masses: Masses, steps: StoredSteps, at: Position, mask: jax.Array) -> Masses:
        leaf = _leaf(steps.ring, at)
        return dataclasses.replace(masses, tree=masses.tree.set(leaf, 0, mask).refresh(leaf))

    def update(
        self, masses: Masses, items: Items, at: Position, priority: jax.Array, mask: jax.Array
    ) -> tuple[Masses, jax.Array]:
        accepted, leaf = mask & jnp.isfinite(priority), _leaf(items.ring, at)
        entry = masses.entry(priority) + int32(~items.contains(at)) * HELD_BACK
        tree = masses.tree.set_largest(leaf, entry, accepted).refresh(leaf)
        largest = jnp.maximum(masses.largest, masses.largest_of(priority, accepted))
        return dataclasses.replace(masses, tree=tree, largest=largest), count(mask & ~accepted)

    def total(self, masses: Masses, items: Items) -> jax.Array:
        return masses.tree.total

    def probability(self, masses: Masses, items: Items, at: Position) -> jax.Array:
        return _share(to_mass(masses.tree.entries(_leaf(items.ring, at))), masses.tree)

    def draw(self, masses: Masses, items: Items, key: jax.Array, size: int, replace: bool) -> Draw:
        if not replace:
            leaf, mass, _ = masses.tree.draw_distinct(draws.seeds(key, size))
        elif self.stratified:
            seed = draws.seeds(key, size + 1)
            leaf, mass = masses.tree.draw(seed[:, 1:], draws.spread_order(seed[:, 0], size))
        else:
            leaf, mass = masses.tree.draw(draws.seeds(key, size), None)
        length = jnp.int32(items.ring.length)
        at = items.ring.at_slot(jax.lax.div(leaf, length), jax.lax.rem(leaf, length))
        return Draw(at, mass > 0, _share(mass, masses.tree))

    def arrivals(self, masses: Masses, items: Items, key: jax.Array, size: int) -> jax.Array:
        return masses.tree.draw_distinct(draws.seeds(key, size))[2]
