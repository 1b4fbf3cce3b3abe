"""Runs a buffer's compiled functions on one device. Its inputs have already been checked."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import Mesh

from jaxreplay._src.base import AnyArray, Array, PyTree, Shape, pytree, static
from jaxreplay._src.base.jax_internals import on_one_device, without_mesh
from jaxreplay._src.buffer import kernel, reading, summaries, writing
from jaxreplay._src.buffer.config import Config
from jaxreplay._src.buffer.state import Signature, State
from jaxreplay._src.compute.compiling import on_current_mesh, with_nans_unchecked
from jaxreplay._src.compute.platforms import platform_of
from jaxreplay._src.steps import Batch, Index, Rows, Schema
from jaxreplay._src.steps.inputs import detached
from jaxreplay._src.views.base import View

T = TypeVar("T")

# The axis along which a sharded engine splits an argument or a result. None gives each a copy.
Split = int | None


@pytree
class Engine:
    """The local engine. `ShardedEngine` overrides what differs on several devices."""

    config: Config
    signature: Signature = static()
    env_shape: Shape = static()  # `(num_envs,)` of the whole buffer, or `()` without an env axis.
    mesh: Mesh | None = static()
    num_shards: int = static()

    @property
    def num_envs(self) -> int:
        return self.config.num_envs * self.num_shards

    def most_items(self, view: View | None = None) -> int:
        """An upper bound on the number of drawable items, of the buffer's view or of another."""
        length = self.config.length
        return self.num_envs * (length if view else self.config.starts.most_items(length))

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """Where states must be, if that is fixed."""
        return None

    def placed(self, state: State) -> State:
        """Moves any NumPy arrays, as from `jax.device_get`, to where `init` would put them."""
        return jax.tree.map(
            lambda x: x if isinstance(x, Array) else jax.device_put(detached(x), self.sharding),
            state,
        )

    def run(
        self,
        function: Callable[..., T],
        state: State,
        *args: tuple[PyTree, Split],
        static: tuple[object, ...] = (),
        out: Split = 0,
    ) -> T:
        """Calls `function(config, state, *args, *static)` on each device's part of the state.

        Each argument comes with the axis that has its envs or rows, and `out` is the result's.
        """
        return function(self.config, state, *(tree for tree, _ in args), *static)

    def split_of(self, index: Index) -> Split:
        """How `index`, and the arrays with a row for each of its rows, reach the devices."""
        return None

    def noted(self, state: State, read: T) -> T:
        """Makes the state's next write wait for `read`, which every device has. Returns `read`."""
        return kernel.noted(state, read)

    def init(self, schema: Schema, device: jax.Device | None) -> State:
        placed: PyTree = {"out_shardings": on_one_device(device)} if device else {}
        create = jax.jit(Config.empty_state, static_argnums=(1, 2, 3), **placed)
        with without_mesh() if device else contextlib.nullcontext():
            state = create(self.config, schema, self.signature, platform_of(device))
        return state if device else on_current_mesh(state)

    def add(self, state: State, rows: Rows) -> State:
        """Serves `extend` too."""
        lead, reads = rows.leading_shape(state.schema), kernel.all_reads(state)
        if 0 in lead:
            return state
        added = self.run(writing.extend, state, (reads, 0), (rows, len(lead) - 1))
        return kernel.written(self.config, added, None)

    def truncate(self, state: State, mask: AnyArray | None) -> State:
        ended = self.run(writing.truncate, state, (kernel.all_reads(state), 0), (mask, 0))
        return kernel.written(self.config, ended, state)

    def clear(self, state: State, mask: AnyArray | None) -> State:
        rest = self.run(writing.clear, state, (kernel.sampler_reads(state), 0), (mask, 0))
        return kernel.written(self.config, rest, state)

    def refresh_priorities(self, state: State) -> State:
        if not self.config.sampler.takes_priorities:
            return state
        fresh = self.run(writing.refresh_priorities, state, (kernel.sampler_reads(state), 0))
        return kernel.written(self.config, fresh, state)

    def update_priorities(
        self, state: State, index: Index, priority: AnyArray, mask: AnyArray | None
    ) -> State:
        if not self.config.sampler.takes_priorities:
            return state
        reads = kernel.sampler_reads(state)
        return self._write_at(writing.update_priorities, state, reads, index, priority, mask)

    def write_back(
        self, state: State, index: Index, values: PyTree, mask: AnyArray | None
    ) -> State:
        reads = kernel.all_reads(state)
        return self._write_at(writing.write_back, state, reads, index, values, mask)

    def _write_at(
        self, write: Callable[..., State], state: State, reads: PyTree, index: Index, *rest: PyTree
    ) -> State:
        args = ((arg, self.split_of(index)) for arg in (index, *rest))
        return kernel.written(self.config, self.run(write, state, (reads, 0), *args), state)

    def pop(self, state: State) -> tuple[State, Batch]:
        rest, batch = writing.pop(self.config, state, kernel.sampler_reads(state))
        return kernel.written(self.config, rest, state), self.noted(rest, batch)

    def sample(self, state: State, key: Array, request: reading.Request) -> Batch:
        return self.noted(state, reading.sample(self.config, state, key, request))

    def get(self, state: State, index: Index, view: View | None) -> Batch:
        return self.noted(state, reading.get(self.config, state, index, view))

    def epoch(self, state: State, key: Array, i: AnyArray, size: int) -> Batch:
        return self.noted(state, reading.epoch(self.config, state, key, i, size))

    def episode_span(self, state: State, index: Index) -> reading.EpisodeSpan:
        return self.noted(state, reading.episode_span(self.config, state, index))

    def span(self, state: State) -> tuple[Array, Array]:
        return self.run(summaries.span, state, static=(bool(self.env_shape),))

    def num_items(self, state: State, view: View | None = None) -> Array:
        return self.run(summaries.num_items, state, (view, None), out=None)

    def num_to_sample(self, state: State, on_every_device: bool = True) -> Array:
        return self.run(summaries.num_to_sample, state, static=(on_every_device,), out=None)

    def stats(self, state: State) -> dict[str, Array]:
        return self.run(summaries.stats, state, out=None)

    def episode_stats(self, state: State, last: AnyArray | None) -> dict[str, PyTree]:
        args = summaries.episode_stats, state, (last, None)
        found = with_nans_unchecked(lambda: self.run(*args, out=None))
        return self.noted(state, found)
