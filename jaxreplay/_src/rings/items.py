"""The drawable items of each env: how many there are, and where the n-th one starts."""

import abc
import dataclasses
import functools

import jax.numpy as jnp

from jaxreplay._src.base import Array, pytree
from jaxreplay._src.base.arrays import arange, count, take, wrap
from jaxreplay._src.rings.grids import Grid, GridSize, grid_for
from jaxreplay._src.rings.ring import Position, Ring, WritePlan
from jaxreplay._src.rings.starts import CompletedStarts, EpisodeBounds, Starts


def _grid(ring: Ring) -> Grid:
    return grid_for(GridSize(ring.num_envs, ring.length, ring.platform), 1)


def _entry(ring: Ring, array: Array, env: Array, slot: Array) -> Array:
    return _grid(ring).read(array, env, slot, 0, 1)[..., 0]


@pytree
class StartList:
    """A queue of each env's drawable starts, for views whose starts are unevenly spaced."""

    t: Array  # The starts' time steps: for each env, a circular queue that begins at `head`.
    position: Array  # By env and slot: where in the queue that step was last put.
    head: Array  # [E]
    count: Array  # [E]

    @classmethod
    def empty(cls, ring: Ring) -> "StartList":
        t, position = (jnp.zeros(_grid(ring).shape, jnp.int32) for _ in range(2))
        return cls(t, position, *(jnp.zeros(ring.num_envs, jnp.int32) for _ in range(2)))

    def without_oldest(self, ring: Ring, number: Array) -> "StartList":
        head = wrap(self.head + number, ring.length)
        return dataclasses.replace(self, head=head, count=self.count - number)

    def up_to_age(self, ring: Ring, oldest: Array) -> "StartList":
        """Drops any number of starts: those past the `[E]` age `oldest`."""
        items, env = _ListedItems(ring, self), arange(ring.num_envs)
        number = ring.platform.largest_where(
            lambda n: (n <= self.count) & (items.age(env, n - 1) > oldest),
            ring.length,
            oldest,
            self,
        )
        return self.without_oldest(ring, number)

    def updated(
        self, plan: WritePlan, completed: CompletedStarts, oldest: Array, most_expired: int
    ) -> "StartList":
        """Drops the starts past the `[E]` age `oldest`, and appends those just completed."""
        ring = plan.after
        rank = arange(most_expired)[:, None]
        position = wrap(self.head[None] + rank, ring.length)
        t = _entry(ring, self.t, arange(ring.num_envs)[None], position)
        expired = (rank < self.count[None]) & (ring.end[None] - t > oldest[None])
        rest = self.without_oldest(ring, ring.platform.computed_once(count(expired, 0)))
        return rest.appended(ring, plan.at(completed.offset), completed.mask)

    def appended(self, ring: Ring, at: Position, mask: Array) -> "StartList":
        """Appends the `[K, E]` starts where `mask` is true."""
        listed, grid = ring.platform.running_sum(mask), _grid(ring)
        position = wrap((self.head + self.count)[None] + listed - 1, ring.length)
        t = grid.write(self.t, at.env, position, mask, 0, ring.t(at)[..., None])
        positions = grid.write(self.position, at.env, at.slot, mask, 0, position[..., None])
        return StartList(t, positions, self.head, self.count + listed[-1])


@dataclasses.dataclass(frozen=True)
class Items(abc.ABC):
    """The drawable items of a state, numbered env by env, and oldest first."""

    ring: Ring

    @property
    @abc.abstractmethod
    def counts(self) -> Array:
        """`[E]`, the number of items in each env."""

    @abc.abstractmethod
    def age(self, env: Array, rank: Array) -> Array:
        """Returns the age of item number `rank` of `env`, counted from that env's oldest."""

    @abc.abstractmethod
    def contains(self, at: Position) -> Array:
        """Whether a drawable item starts at each of the stored steps `at`."""

    @abc.abstractmethod
    def newer(self, at: Position) -> Array:
        """Counts the items of the same env that are newer than each of the drawable items `at`."""

    @functools.cached_property
    def _running_counts(self) -> Array:
        return self.ring.platform.running_sum(self.counts)

    @property
    def total(self) -> Array:
        if self.ring.platform.saves_kernels:
            # Sampling needs the running counts anyway, so this saves a kernel.
            return self._running_counts[-1]
        return jnp.sum(self.counts, dtype=jnp.int32)

    def nth(self, rank: Array) -> Position:
        """Returns the starts of the items with the numbers `rank`, counted over all envs."""
        platform, before = self.ring.platform, self._running_counts - self.counts
        env = platform.largest_where(
            lambda env: take(before, env) <= rank, len(before) - 1, rank, before
        )
        return self.ring.at(env, self.age(env, rank - take(before, env)))

    def newest(self, number: Array) -> "Items":
        """Returns each env's newest `number` items, or all if it has fewer."""
        return _NewestItems(self.ring, self, jnp.maximum(self.counts - jnp.maximum(number, 0), 0))


@dataclasses.dataclass(frozen=True)
class _NewestItems(Items):
    among: Items
    skipped: Array  # [E]

    @property
    def counts(self) -> Array:
        return self.among.counts - self.skipped

    def age(self, env: Array, rank: Array) -> Array:
        return self.among.age(env, rank + take(self.skipped, env))

    def contains(self, at: Position) -> Array:
        is_recent = (take(self.counts, at.env) > 0) & (at.age <= self.age(at.env, jnp.int32(0)))
        return self.among.contains(at) & is_recent

    def newer(self, at: Position) -> Array:
        return self.among.newer(at)


@dataclasses.dataclass(frozen=True)
class _EvenItems(Items):
    youngest: Array
    oldest: Array | None  # None if every stored step is recent enough.
    stride: int

    @property
    def counts(self) -> Array:
        oldest = self.ring.size if self.oldest is None else self.oldest
        return jnp.maximum(oldest - self.youngest + self.stride, 0) // self.stride

    def age(self, env: Array, rank: Array) -> Array:
        oldest = self.youngest + (self.counts - 1) * self.stride
        return take(oldest, env) - rank * self.stride

    def contains(self, at: Position) -> Array:
        distance = at.age - take(self.youngest, at.env)
        found = (distance >= 0) & (distance % self.stride == 0)
        return found if self.oldest is None else found & (at.age <= take(self.oldest, at.env))

    def newer(self, at: Position) -> Array:
        return (at.age - take(self.youngest, at.env)) // self.stride


@dataclasses.dataclass(frozen=True)
class _ListedItems(Items):
    listed: StartList

    @property
    def counts(self) -> Array:
        return self.listed.count

    def age(self, env: Array, rank: Array) -> Array:
        position = wrap(take(self.listed.head, env) + rank, self.ring.length)
        return take(self.ring.end, env) - _entry(self.ring, self.listed.t, env, position)

    def _rank(self, at: Position) -> Array:
        position = _entry(self.ring, self.listed.position, at.env, at.slot)
        return wrap(position - take(self.listed.head, at.env), self.ring.length)

    def contains(self, at: Position) -> Array:
        # `position` is never cleared, so it is trusted only if the queue points back at this step.
        rank = self._rank(at)
        return (rank < take(self.counts, at.env)) & (self.age(at.env, rank) == at.age)

    def newer(self, at: Position) -> Array:
        return take(self.counts, at.env) - 1 - self._rank(at)


def items_of(starts: Starts, steps: EpisodeBounds, listed: StartList | None) -> Items:
    """Without a list, the starts must be evenly spaced."""
    ring = steps.ring
    if listed is not None:
        return _ListedItems(ring, listed)
    oldest = starts.oldest(steps) if starts.before else None
    return _EvenItems(ring, starts.youngest(ring), oldest, starts.stride)
