"""The sampler that draws items in proportion to their priority mass.

Each slot has one leaf of the sum tree. A drawable item's leaf is its mass. If a priority is given
for a step that isn't drawable yet, its leaf holds that mass with the sign bit set, which counts as
zero. Other leaves are zero.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, MeshAxes, PyTree, Scalar, pytree, static
from jaxreplay._src.base.arrays import INT32_MAX, arange, count, int32, select, take
from jaxreplay._src.base.jax_internals import values_behind
from jaxreplay._src.base.settings import boolean, normalize, real_number, settings, traceable
from jaxreplay._src.compute import after, draws
from jaxreplay._src.rings import CompletedStarts, Items, Position, Ring, WritePlan
from jaxreplay._src.samplers.base import Draw, Sampler
from jaxreplay._src.samplers.mass_rule import MassRule
from jaxreplay._src.samplers.return_priority import ReturnPriority
from jaxreplay._src.samplers.sum_tree import SumTree, empty_tree
from jaxreplay._src.samplers.sum_tree.rows import PENDING, to_entry, to_mass
from jaxreplay._src.steps import Schema
from jaxreplay._src.storage import Saved, StoredSteps


@pytree
class Priorities:
    """The state of `Prioritized`."""

    tree: SumTree
    largest: Array  # The largest priority accepted so far, and at least 1.
    rule: MassRule
    # The rule of the buffer that first wrote to it, which may go on after another has annealed
    # `rule`. Until that write it is `MassRule.unset()`, and any buffer may still bring its own.
    first_rule: MassRule
    mesh_axes: MeshAxes = static()  # The mesh axes over which `largest` is shared, if any.

    @property
    def large_arrays(self) -> list[Array]:
        return self.tree.large_arrays

    @property
    def results_of_write(self) -> Array:
        return self.tree.total

    def largest_of(self, priority: Array, accepted: Array) -> Array:
        """Returns the largest accepted priority along the last axis, over all devices."""
        largest = jnp.where(accepted, jnp.abs(priority), 0).max(-1)
        return largest if self.mesh_axes is None else jax.lax.pmax(largest, self.mesh_axes)


def _leaf(ring: Ring, at: Position) -> Array:
    return at.env * ring.length + at.slot


def _every_slot(ring: Ring, tree: SumTree) -> tuple[Position, Array]:
    """Returns the position of each of the tree's leaves, and whether it holds a step."""
    env, slot = jnp.divmod(tree.every_leaf, jnp.int32(ring.length))
    at = ring.at_slot(jnp.minimum(env, ring.num_envs - 1), slot)
    return at, (env < ring.num_envs) & ring.holds(at)


def _one_in_each_block(ring: Ring, run: Array) -> Array:
    """Thins out `[N, E]` leaves of consecutive steps to fewer that have the same ancestors.

    It keeps evenly spaced leaves, so there is one in each block that the steps cover entirely. Any
    other block that they touch contains the first or last step, or an end of the ring.
    """
    ring_ends = arange(ring.num_envs)[None] * ring.length + arange(2)[:, None] * (ring.length - 1)
    fewer = jnp.concatenate([run[:: ring.platform.leaf_block], run[-1:], ring_ends])
    return fewer if len(fewer) < len(run) else run


def _is_neither(own: PyTree, current: PyTree, first: PyTree) -> PyTree:
    """Whether a setting is at odds with a state. Two programs may round a schedule differently."""
    return (first >= 0) & (abs(own - current) > 1e-5 * current) & (abs(own - first) > 1e-5 * first)


def _share(mass: Array, tree: SumTree) -> Array:
    return mass / jnp.where(tree.total > 0, tree.total, 1)


@settings
class Prioritized(Sampler):
    """Prioritized experience replay ([Schaul et al., 2016](https://arxiv.org/abs/1511.05952)).

    A TD error can be passed as the priority:

        mass = (abs(priority) + eps)**alpha
        probability = mass / total mass
        weight = (num_items * probability)**-beta / the largest such value in the batch

    The sums don't drift, however long the run, and an item of mass zero is never sampled. A state
    takes on `alpha` and `eps` with its first `add`. To change them later, use `refresh_priorities`.

    Attributes:
      alpha: the priority exponent. 0 samples uniformly.
      beta: the importance-sampling exponent. 1 corrects the bias fully. `sample` can override it.
      eps: keeps an item of priority zero from never being sampled.
      initial: the priority of a new item that was given none: `"max"` for the largest so far (at
        least 1), a number, or a `ReturnPriority`.
      stratified: whether each row of a batch comes from its own equal part of the total mass. The
        rows are then shuffled, so that any slice of the batch is still a fair sample.

    Examples:
      >>> buffer = jaxreplay.Buffer(100, sampler=jaxreplay.Prioritized(1.0, eps=0.0))
      >>> state = buffer.extend(buffer.init({"x": 0}), {"x": [7, 8]}, priority=[1.0, -3.0])
      >>> buffer.get(state, jaxreplay.Index(env=0, t=[0, 1])).probability.tolist()
      [0.25, 0.75]
    """

    alpha: Scalar = traceable(default=0.6)
    _: dataclasses.KW_ONLY
    beta: Scalar = traceable(default=0.4)
    eps: Scalar = traceable(default=1e-6)
    initial: Literal["max"] | Scalar | ReturnPriority = "max"
    stratified: bool = static(boolean, default=False)

    _saved_as = "Prioritized initial stratified"

    def __post_init__(self) -> None:
        if not isinstance(self.initial, str | ReturnPriority):
            normalize(self, initial=real_number("initial", self.initial))
        elif isinstance(self.initial, str) and self.initial != "max":
            raise ValueError(
                f'`initial` must be "max", a number or a `ReturnPriority`, got {self.initial!r}.'
            )

    def init(self, ring: Ring, mesh_axes: MeshAxes) -> Priorities:
        tree = empty_tree(ring.num_envs * ring.length, ring.platform)
        rule = MassRule.of(self.alpha, self.eps)
        return Priorities(tree, jnp.float32(1), rule, MassRule.unset(), mesh_axes)

    def check(self, window: int, *, schema: Schema | None = None, state: PyTree = None) -> None:
        if isinstance(self.initial, ReturnPriority):
            self.initial.check(window, schema)
        for name in () if state is None else ("alpha", "eps"):
            own = values_behind(getattr(self, name))
            of_state = getattr(state.rule, name), getattr(state.first_rule, name)
            if any(isinstance(x, jax.core.Tracer) for x in (own, *of_state)):
                continue
            current, first = (np.asarray(x).flat[0] for x in of_state)  # The same on each device.
            if _is_neither(np.asarray(own), current, first).any():
                raise ValueError(
                    f"This state's priorities were computed with `{name}={current:g}`, and this "
                    f"buffer has {own}. To recompute them with its `{name}`, first call "
                    "`state = buffer.refresh_priorities(state)`."
                )

    def _is_overruled(self, state: Priorities) -> Array:
        """1 if `check` would refuse the state and otherwise 0, for counting that inside `jit`."""
        own, rule, first = MassRule.of(self.alpha, self.eps), state.rule, state.first_rule
        differs = jax.tree.map(_is_neither, own, rule, first)
        return int32(differs.alpha | differs.eps)

    def _claimed(self, state: Priorities) -> Priorities:
        """Gives this sampler's rule to a state that nothing has been written to."""
        own = MassRule.of(self.alpha, self.eps)
        rules = select(state.first_rule.alpha < 0, (own, own), (state.rule, state.first_rule))
        return dataclasses.replace(state, rule=rules[0], first_rule=rules[1])

    def add(
        self,
        state: Priorities,
        steps: StoredSteps,
        plan: WritePlan,
        completed: CompletedStarts,
        priority: Array | None,
    ) -> tuple[Priorities, dict[str, Array | None]]:
        ring, tree, changed, state = plan.after, state.tree, [], self._claimed(state)
        if (expired := completed.expired) is not None:
            tree = tree.set(_leaf(ring, expired), 0, expired.age <= ring.length)
            changed.append(_one_in_each_block(ring, _leaf(ring, expired)))

        given = jnp.zeros_like(plan.offset)
        largest = jnp.broadcast_to(state.largest, (plan.num_rows,))
        rejected = None
        if priority is not None:
            accepted = plan.keep & jnp.isfinite(priority)
            rejected = count(plan.keep & ~accepted)
            given = jnp.where(accepted, state.rule.entry(priority) + PENDING, 0)
            largest_given = ring.platform.running_max(state.largest_of(priority, accepted))
            largest = jnp.maximum(largest, largest_given)
        new = _leaf(ring, plan.at(plan.offset))
        at = plan.at(completed.offset)
        leaf, mask = _leaf(ring, at), completed.mask
        if completed.covers_write:
            earlier = len(leaf) - plan.num_rows
            pending = jnp.concatenate([tree.entries(leaf[:earlier]), given])
            mask = jnp.concatenate([mask[:earlier], plan.stored])
        else:
            tree = tree.set(new, given, plan.stored)
            pending = tree.entries(leaf)
            changed.append(_one_in_each_block(ring, new))
        # Otherwise a GPU might read these in the kernel that writes the leaves, and need a copy.
        pending = ring.platform.computed_once(pending)
        if isinstance(self.initial, ReturnPriority):
            oldest = None if completed.look_back is None else completed.look_back + plan.num_rows
            initial = self.initial.of(steps, at, oldest)
            not_finite = count(completed.mask & (pending >= 0) & jnp.isnan(initial))
            rejected = not_finite if rejected is None else rejected + not_finite
            entry = state.rule.entry(jnp.where(jnp.isnan(initial), 1.0, initial))
        elif isinstance(self.initial, str):
            entry = state.rule.entry(state.largest if priority is None else largest)
            entry = entry if priority is None else take(entry, completed.row)
        else:
            entry = state.rule.entry(jnp.asarray(self.initial, jnp.float32))
        entry = jnp.where(pending < 0, pending & INT32_MAX, entry)
        rows = leaf, jnp.where(completed.mask, entry, pending), mask
        # XLA turns a scatter of one value into a slice update, and on a mesh it repeats that on a
        # copy of the leaves. A second, masked-out row prevents it.
        is_alone = state.mesh_axes and leaf.size == 1
        tree = tree.set(*(jnp.pad(x, ((0, 1), (0, 0))) if is_alone else x for x in rows))
        changed.append(_one_in_each_block(ring, leaf) if completed.is_run else leaf)
        tree = tree.refresh(jnp.concatenate(changed))
        counts = {"rejected_priorities": rejected, "alpha_mismatches": self._is_overruled(state)}
        return dataclasses.replace(state, tree=tree, largest=largest[-1]), counts

    def forget(
        self, state: Priorities, ring: Ring, oldest: Array, *, only: Position | None = None
    ) -> Priorities:
        if only is not None:
            leaf = _leaf(ring, only)
            tree = state.tree.set(leaf, 0, only.age > oldest).refresh(leaf)
            return dataclasses.replace(state, tree=tree)
        tree, (at, is_stored) = state.tree, _every_slot(ring, state.tree)
        stays = is_stored & (at.age <= take(after(tree.total, oldest), at.env))
        tree = tree.with_leaves(jnp.where(stays, tree.leaves, 0))
        return dataclasses.replace(state, tree=tree)

    def refresh(
        self, state: Priorities, items: Items, is_pending: Callable[[Position], Array]
    ) -> Priorities:
        old, new = state.rule, MassRule.of(self.alpha, self.eps)
        differs = (old.alpha != new.alpha) | (old.eps != new.eps)
        new = select(differs, new, old)  # Under `shard_map`, it must vary as the old one does.
        leaves, (at, is_stored) = state.tree.leaves, _every_slot(items.ring, state.tree)
        has_pending_mass, is_item = leaves < 0, is_stored & items.contains(at)
        priority = old.priority(leaves & INT32_MAX)
        counts = is_item | (is_stored & has_pending_mass & is_pending(at))
        largest = jnp.maximum(state.largest_of(priority.ravel(), counts.ravel()), 1)
        # Masses that needn't change are left alone, so that they aren't rounded again.
        changes = (is_item | has_pending_mass) & differs
        leaves = jnp.where(changes, new.entry(priority) | (leaves & PENDING), leaves)
        tree = state.tree.with_leaves(leaves)
        first = select(state.first_rule.alpha < 0, old, state.first_rule)
        return dataclasses.replace(state, tree=tree, largest=largest, rule=new, first_rule=first)

    def update(
        self, state: Priorities, items: Items, at: Position, priority: Array, mask: Array
    ) -> tuple[Priorities, Array]:
        accepted, leaf = mask & jnp.isfinite(priority), _leaf(items.ring, at)
        entry = state.rule.entry(priority) + int32(~items.contains(at)) * PENDING
        tree = state.tree.set_largest(leaf, entry, accepted).refresh(leaf)
        largest = jnp.maximum(state.largest, state.largest_of(priority, accepted))
        return dataclasses.replace(state, tree=tree, largest=largest), count(mask & ~accepted)

    def total(self, state: Priorities, items: Items) -> Array:
        return state.tree.total

    def probability(self, state: Priorities, items: Items, at: Position) -> Array:
        return _share(state.tree.masses(_leaf(items.ring, at)), state.tree)

    def draw(self, state: Priorities, items: Items, key: Array, size: int, replace: bool) -> Draw:
        arrival = None
        if not replace:
            leaf, mass, arrival = state.tree.draw_distinct(draws.seeds(key, size))
        elif self.stratified:
            seed = draws.seeds(key, size + 1)
            leaf, mass = state.tree.draw(seed[:, 1:], draws.spread_order(seed[:, 0], size))
        else:
            leaf, mass = state.tree.draw(draws.seeds(key, size), None)
        length = jnp.int32(items.ring.length)
        at = items.ring.at_slot(jax.lax.div(leaf, length), jax.lax.rem(leaf, length))
        return Draw(at, mass > 0, _share(mass, state.tree), arrival)

    def save_head(self, state: Priorities, ring: Ring) -> Saved:
        rule = self._claimed(state).rule
        scalars = {"largest_priority": state.largest, "alpha": rule.alpha, "eps": rule.eps}
        return {name: jnp.broadcast_to(x, ring.num_envs) for name, x in scalars.items()}

    def load_head(self, state: Priorities, saved: Saved) -> Priorities:
        rule = MassRule(saved["alpha"][0], saved["eps"][0])
        largest = saved["largest_priority"][0]
        return dataclasses.replace(state, largest=largest, rule=rule, first_rule=state.rule)

    def save_chunk(self, state: Priorities, ring: Ring, at: Position) -> Saved:
        entry = state.tree.entries(_leaf(ring, at))
        return {"mass": to_mass(entry & ~PENDING), "mass_is_waiting": entry < 0}

    def load_chunk(self, state: Priorities, saved: Saved, ring: Ring, at: Position) -> Priorities:
        entry = to_entry(saved["mass"]) + int32(saved["mass_is_waiting"]) * PENDING
        tree = state.tree.set(_leaf(ring, at), entry, ring.holds(at))
        return dataclasses.replace(state, tree=tree.refresh(_leaf(ring, at)))
