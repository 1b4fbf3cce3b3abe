"""A buffer whose envs are split over the devices of a mesh.

Each device holds the state of an ordinary buffer of its own envs. The arrays of those states are
stacked along a first, sharded axis, and each method runs that buffer's under `shard_map`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxreplay._src.base import inputs
from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.base.compiling import with_nans_unchecked
from jaxreplay._src.base.settings import boolean, settings, static
from jaxreplay._src.base.types import PyTree, Scalar
from jaxreplay._src.buffer import checks, ordering, summaries
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import Signature, State
from jaxreplay._src.sharded import per_device
from jaxreplay._src.sharded.per_device import Devices
from jaxreplay._src.views.base import View

T = TypeVar("T")


@settings
class Sharded:
    """The methods of `buffer`, with its envs split over a mesh axis.

    Indices, counts, `probability` and `weight` are those of the whole buffer. Each device adds
    its own envs' steps, and draws an equal part of each batch from them, so a cycle sends only a
    few scalars between devices. The batch comes back sharded along its first axis.

    A device with few items or little mass still fills its part, or leaves it invalid if it has
    none. `probability` allows for that, and with `beta=1` the weights undo it. With `Uniform`,
    `beta` defaults to 1, which gives weights of 1 while the devices hold equal numbers.

    Attributes:
      buffer: the whole buffer, whose `num_envs` must divide by the size of `axis`.
      mesh: a `jax.sharding.Mesh`, with explicit or automatic axes.
      axis: the name of one of its axes, or a tuple of names. Others hold copies.

    >>> mesh = jax.make_mesh((2,), ("data",))
    >>> buffer = jaxreplay.Sharded(jaxreplay.Buffer(1000, num_envs=4), mesh, "data")
    >>> state = buffer.add(buffer.init(0.0), jnp.arange(4.0))
    >>> buffer.sample(state, jax.random.key(0), 64).data.addressable_shards[0].data.shape
    (32,)
    """

    buffer: Buffer
    mesh: Mesh = static()
    axis: str | tuple[str, ...] = static()

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer):
            raise ValueError(f"`buffer` must be a `Buffer`, got {self.buffer!r:.80}.")
        if not isinstance(self.mesh, Mesh):
            raise ValueError(f"`mesh` must come from `jax.make_mesh`, got {self.mesh!r:.80}.")
        if not self._names or any(name not in self.mesh.axis_names for name in self._names):
            raise ValueError(f"`axis` must be among {self.mesh.axis_names}, got {self.axis!r}.")
        self._per_device("num_envs", self.buffer.num_envs)

    @property
    def _names(self) -> tuple[str, ...]:
        return self.axis if isinstance(self.axis, tuple) else (self.axis,)

    @property
    def _size(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self._names)

    def _per_device(self, name: str, number: int | None) -> int:
        if number is None or number % self._size:
            raise ValueError(
                f"`{name}` must be a multiple of {self._size}, the size of the mesh axis "
                f"{self.axis!r}, got {number}. "
                f"Make it {-(-(number or 1) // self._size) * self._size}."
            )
        return number // self._size

    @functools.cached_property
    def _devices(self) -> Devices:
        num_envs = self._per_device("num_envs", self.buffer.num_envs)
        capacity = self.buffer.capacity // self._size
        local = dataclasses.replace(self.buffer, capacity=capacity, num_envs=num_envs)
        return Devices(local, self.mesh, self._names, self._size)

    @functools.cached_property
    def _signature(self) -> Signature:
        return *self.buffer._signature, ("shards", f"{self._size} on {self._names}")

    def _check(self, state: State) -> None:
        checks.state(state, self._signature, (self._size,))

    def _is_local(self, index: Index) -> bool:
        """Whether `index` is the very object that was drawn, so that each row is on its device."""
        return (
            vars(index).get("_drawn_by") == self._signature if isinstance(index, Index) else False
        )

    def _drawn(self, state: State, batch: Batch) -> Batch:
        vars(batch.index)["_drawn_by"] = self._signature
        return ordering.noted(state, batch)

    def _replicated(self, state: State, read: T) -> T:
        """`read`, after noting it for later writes, which split their notes over the devices."""

        def one_for_each(leaf: jax.Array) -> jax.Array:
            return jnp.repeat(leaf.ravel()[:1], self._size)

        if isinstance(state.small_array, jax.core.Tracer):
            ordering.noted(state, jax.tree.map(one_for_each, read))
        return read

    def init(self, example: PyTree) -> State:
        """As `Buffer.init`. Each device allocates only its own part."""
        schema = checks.schema_of(example, self.buffer.fields, self.buffer.view)
        return per_device.init(self._devices, schema, self._signature)

    def add(
        self,
        state: State,
        step: PyTree,
        *,
        mask: Any = None,
        truncate: Any = None,
        priority: Any = None,
    ) -> State:
        """As `Buffer.add`. Inputs that are sharded along their env axis stay where they are."""
        self._check(state)
        checks.warn_if_copied(state)
        return self._write(state, step, self.buffer._envs, mask, truncate, priority)

    def extend(
        self,
        state: State,
        steps: PyTree,
        *,
        mask: Any = None,
        truncate: Any = None,
        priority: Any = None,
    ) -> State:
        """As `Buffer.extend`."""
        self._check(state)
        lead = (inputs.num_steps(state.schema, steps), *self.buffer._envs)
        return self._write(state, steps, lead, mask, truncate, priority)

    def _write(self, state: State, steps: PyTree, lead: tuple[int, ...], *options: Any) -> State:
        checked = inputs.write(state.schema, steps, lead, *options)
        if 0 in lead:
            return state
        reads = ordering.reads_of(state)
        return ordering.written(per_device.extend(self._devices, len(lead), state, reads, checked))

    def _rewrite(self, method: str, state: State, is_local: bool, *args: Any, mask: Any) -> State:
        reads = ordering.reads_of(state)
        changed = per_device.rewrite(self._devices, method, is_local, state, reads, args, mask)
        return ordering.written(changed, state)

    def truncate(self, state: State, mask: Any = None) -> State:
        """As `Buffer.truncate`."""
        self._check(state)
        mask = inputs.optional_flag("mask", mask, self.buffer._envs, or_scalar=True)
        return self._rewrite("truncate", state, True, mask=mask)

    def sample(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
    ) -> Batch:
        """As `Buffer.sample`. `batch_size` must divide by the size of the mesh axis.

        `replace=False` and `stratified` apply to each device's part.
        """
        self._check(state)
        size = self._per_device("batch_size", checks.batch_size(batch_size))
        options = (checks.key(key), checks.beta(beta), checks.optional_view(view))
        batch = per_device.sample(self._devices, size, boolean("replace", replace), state, *options)
        return self._drawn(state, batch)

    def get(self, state: State, index: Index, *, view: View | None = None) -> Batch:
        """As `Buffer.get`. It is local for a drawn batch's own `index`, and else replicated."""
        self._check(state)
        is_local, view = self._is_local(index), checks.optional_view(view)
        batch = per_device.get(self._devices, is_local, state, inputs.index(index), view)
        return self._drawn(state, batch) if is_local else self._replicated(state, batch)

    def update_priorities(
        self, state: State, index: Index, priority: Any, *, mask: Any = None
    ) -> State:
        """As `Buffer.update_priorities`.

        It is local for a drawn batch's own `index`. Any other index, such as one that was built,
        sliced or passed out of `jit`, is first sent to all the devices, with its priorities.
        """
        self._check(state)
        *args, mask = inputs.update(index, priority, mask)
        if not self.buffer.sampler.uses_priorities:
            return state
        return self._rewrite("update_priorities", state, self._is_local(index), *args, mask=mask)

    def write_back(
        self, state: State, index: Index, values: Mapping[str, PyTree], *, mask: Any = None
    ) -> State:
        """As `Buffer.write_back`, and local when `update_priorities` would be."""
        self._check(state)
        rows = inputs.index(index)
        fields, mask = checks.written_back(self.buffer._parts, state, values, mask, len(rows.t))
        return self._rewrite("_write_back", state, self._is_local(index), rows, fields, mask=mask)

    def _write_back(self, state: State, index: Index, fields: Any, *, mask: Any) -> State:
        return self._rewrite("_write_back", state, False, index, fields, mask=mask)

    def pop(self, state: State) -> tuple[State, Batch]:
        """As `Buffer.pop`."""
        self._check(state)
        rest, batch = per_device.pop(self._devices, state, ordering.reads_of(state))
        return ordering.written(rest, state), self._drawn(rest, batch)

    def epoch(self, state: State, key: jax.Array, batch_size: int, i: Any) -> Batch:
        """As `Buffer.epoch`. The shuffle is global, so the batch's rows do cross devices."""
        self._check(state)
        size = self._per_device("batch_size", checks.batch_size(batch_size)) * self._size
        i = inputs.scalar("i", i, jnp.int32)
        batch = per_device.epoch(self._devices, size, state, checks.key(key), i)
        return ordering.noted(state, batch)

    def span(self, state: State) -> tuple[jax.Array, jax.Array]:
        """As `Buffer.span`."""
        self._check(state)
        return per_device.span(self._devices, state)

    def num_items(self, state: State) -> jax.Array:
        """As `Buffer.num_items`."""
        return self.stats(state)["num_items"]

    def can_sample(self, state: State, min_items: Any = 1) -> jax.Array:
        """As `Buffer.can_sample`."""
        return self.num_items(state) >= checks.min_items(min_items, self.buffer._parts.most_items)

    def stats(self, state: State) -> dict[str, jax.Array]:
        """As `Buffer.stats`."""
        self._check(state)
        return per_device.stats(self._devices, state)

    def episode_stats(self, state: State, last: Any = None) -> dict[str, jax.Array]:
        """As `Buffer.episode_stats`."""
        self._check(state)
        arguments = self._devices, state, checks.last_steps(last)
        return self._replicated(state, with_nans_unchecked(per_device.episode_stats, *arguments))

    def spec(self, example: PyTree, batch_size: int) -> summaries.Spec:
        """As `Buffer.spec`. `nbytes` is the sum over the mesh axis."""
        size = self._per_device("batch_size", checks.batch_size(batch_size))
        nbytes = self._devices.local.spec(example, size).nbytes * self._size
        return dataclasses.replace(self.buffer.spec(example, batch_size), nbytes=nbytes)


def whole(buffer: Any) -> Buffer:
    """The `Buffer` that `buffer` is or shards."""
    if not isinstance(buffer, Buffer | Sharded):
        raise ValueError(f"`buffer` must be a `Buffer` or a `Sharded` one, got {buffer!r:.80}.")
    return buffer.buffer if isinstance(buffer, Sharded) else buffer


def on_devices(buffer: Buffer | Sharded, state: State) -> State:
    """`state`, with any NumPy arrays, as from `jax.device_get`, put where `init` would put them."""
    place = (
        NamedSharding(buffer.mesh, buffer._devices.spec(0)) if isinstance(buffer, Sharded) else None
    )
    return jax.tree.map(
        lambda leaf: (
            leaf if isinstance(leaf, jax.Array) else jax.device_put(inputs.detached(leaf), place)
        ),
        state,
    )


def on_each_device(
    buffer: Buffer | Sharded,
    function: Callable[..., Any],
    state: State,
    *args: tuple[PyTree, per_device.Split],
    out: per_device.Split = 0,
) -> Any:
    """`function(buffer, state, *args)`, once for a `Buffer` and on each device if it is sharded.

    Each argument comes with its env axis, and `out` is the result's.
    """
    if isinstance(buffer, Sharded):
        return buffer._devices.run(function, state, *args, out=out)
    return function(buffer, state, *(tree for tree, _ in args))
