"""A stream of frames that holds only each frame's root, beside a store of the trees' nodes."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, pytree, static
from jaxreplay._src.base.arrays import (
    arange,
    delayed,
    int32,
    loop,
    nbytes,
    take,
    to_bits,
    with_axes,
    wrap,
)
from jaxreplay._src.base.display import Row, known
from jaxreplay._src.codecs.compressed.budget import NodeBudget, rounded_down
from jaxreplay._src.codecs.compressed.store import (
    POINTER_RANGE,
    Nodes,
    NodeStore,
    TreeShape,
    TrialStore,
)
from jaxreplay._src.codecs.compressed.tiling import Tiling
from jaxreplay._src.rings import Position, WritePlan
from jaxreplay._src.storage import FrameStream, Saved
from jaxreplay._src.storage.frame_stream import Appends, Entries, Frames
from jaxreplay._src.storage.holders import Usage
from jaxreplay._src.storage.table import to_bytes

_MOST_NODES = 2**30


@pytree
class CompressedFrames(Frames):
    nodes: Nodes
    # [E] each: the nodes that recent steps took, and their number. Both are halved now and then.
    recent_nodes: Array
    recent_steps: Array
    name: str = static()
    budget: NodeBudget = static()
    # While a larger buffer's checkpoint is loaded, how far back its pointers may reach.
    saved_window: int | None = static(default=None)

    @property
    def large_arrays(self) -> list[Array]:
        return [*self.values, self.nodes.words]

    @property
    def results_of_write(self) -> PyTree:
        return self.cursor, self.nodes.cursor

    def summary(self) -> list[Row]:
        nodes, steps = known(self.recent_nodes), known(self.recent_steps)
        if nodes is None or steps is None:
            return []
        return [(self.name, self.budget.advice(nodes, steps))]


def _tiled(name: str, frame: PyTree, frames_per_step: int) -> tuple[Tiling, TreeShape]:
    """Chooses the smallest tiles with which one step uses at most a quarter of the pointers."""
    num_leaves, most = sum(leaf.size > 0 for leaf in jax.tree.leaves(frame)), POINTER_RANGE // 4
    if num_leaves * frames_per_step > most:  # However large the tiles, each leaf needs one.
        raise ValueError(
            f"`Compressed` takes at most {most:,} arrays in a step, and `{name}` has "
            f"{num_leaves:,} in each of {frames_per_step:,} frames. Join them into fewer arrays, "
            "stack fewer frames, or give the codec to the large ones alone, by their paths."
        )
    tilings = (Tiling(frame, 4 << i) for i in itertools.count())
    shapes = ((x, TreeShape(x.num_tiles, x.words, frames_per_step)) for x in tilings)
    return next(pair for pair in shapes if pair[1].step_nodes <= most)


def _node_ends(after: CompressedFrames, roots: Array) -> Array:
    """Returns `[T + 1, E]`: the store's end before each row that gave `roots`, and after all."""
    return jnp.concatenate([int32(roots[:, :, 0, 0]), after.nodes.end[None]])


class CompressedStream(FrameStream):
    def __init__(self, plain: FrameStream, ratio: float, name: str, num_steps: int):
        self._name = name
        self._tiling, tree = _tiled(name, plain.spec, plain.frames_per_step)
        root = jax.ShapeDtypeStruct((tree.root_words,), jnp.uint32)
        super().__init__(
            plain.added, plain.stacking, plain.after, plain.num_stacks, plain.size, root
        )
        index_bytes = self.length * nbytes(root) + num_steps * self.num_stacks * nbytes(self.record)
        plain_bytes = self.length * nbytes(self.spec)
        self._budget = budget = NodeBudget(ratio, tree, num_steps, plain_bytes, index_bytes)
        if budget.length > _MOST_NODES:
            raise ValueError(
                f"Compressed({ratio:g}) can hold 2^30 tiles of `{name}` for each env, and this has "
                f"room for {budget.length:,}. Raise `num_envs` or the ratio, or lower `capacity`."
            )
        # A step's stack may begin in the frames of an earlier step, with a few others in between.
        earlier_frames = tree.frames_per_step + self.num_frames - 1
        is_one_frame = tree.frames_per_step == 1
        self._earlier_nodes = 0 if is_one_frame else earlier_frames * tree.frame_nodes
        self._store = NodeStore(
            tree, self.size._replace(length=max(budget.length, 1)), budget.window
        )

    def check_takes_codecs(self) -> None:
        raise ValueError(
            f"`Compressed` must be the last codec of `{self._name}`, and appear once, as in "
            "`(FrameStack(4), Compressed(8))`. Put the others before it."
        )

    def check_holds(self, item_steps: int) -> None:
        """An item must fit even if its frames are noise."""
        budget, tree = self._budget, self._store.tree
        item_nodes = (item_steps + self.num_frames + self.num_stacks - 2) * tree.frame_nodes
        needed = max(item_nodes, self._earlier_nodes + tree.step_nodes)
        if budget.length - budget.window >= needed:
            return
        ratio = rounded_down(budget.ratio_that_holds(needed))
        fix = f"lower the ratio to {ratio:g}" if ratio >= 1 else "remove the codec"
        raise ValueError(
            f"Compressed({budget.ratio:g}) leaves each env too little room for one item of "
            f"`{self._name}` whose frames don't compress. Raise `capacity`, or {fix}."
        )

    @property
    def stored(self) -> PyTree:
        tile = jax.ShapeDtypeStruct((self._store.length, self._store.tree.words), jnp.uint32)
        return {"roots": with_axes((self.length,), self.entry), "tiles": tile}

    @property
    def always_held(self) -> int:
        room = self._store.length - self._store.window - self._earlier_nodes
        return min(super().always_held, room // self._store.tree.step_nodes)

    def most_evicted(self, num_rows: int) -> int:
        tree = self._store.tree
        # The stacks that begin in the frames of n steps are those of the next `num_frames` too.
        return -(-num_rows * tree.step_nodes // tree.least_nodes) + 1 + self.num_frames

    def init(self) -> CompressedFrames:
        recent = (jnp.zeros(self.num_envs, jnp.int32) for _ in range(2))
        own = self._store.init(), *recent, self._name, self._budget
        return CompressedFrames(*vars(super().init()).values(), *own)

    def _appended(
        self, store: NodeStore, arrays: CompressedFrames, appends: Appends
    ) -> tuple[CompressedFrames, Array]:
        """Stores the fresh frames step by step. Also returns their roots, `[T, E, frames, n]`."""
        back = arange(self.num_frames)[None, None, ::-1]
        mask = jnp.concatenate([back < fresh[..., None] for fresh in appends.fresh], -1)
        shape, tree = mask.shape[1:], store.tree
        # As bytes from the start, since XLA may alter the NaNs of narrow floats when it moves them.
        stacks = jax.tree.map(to_bytes, [self.after.encode(each, 3) for each in appends.stacks])

        def append_row(i: Array, carry: PyTree) -> PyTree:
            nodes, used, steps, roots = carry
            row = jax.tree.map(lambda x: x[i], stacks)
            frames = jax.tree.map(lambda *x: jax.lax.collapse(jnp.concatenate(x, 1), 0, 2), *row)
            tiles = self._tiling.cut(frames).reshape(*shape, tree.num_tiles, tree.words)
            after, root = store.append(nodes, tiles, mask[i])
            used, steps = used + (after.end - nodes.end), steps + int32(mask[i].any(1))
            halves = (steps > max(self._budget.num_steps, 64)) | (used > _MOST_NODES)
            return after, used >> int32(halves), steps >> int32(halves), roots.at[i].set(root)

        roots = jnp.zeros((*mask.shape, tree.root_words), jnp.uint32)
        carry = arrays.nodes, arrays.recent_nodes, arrays.recent_steps, roots
        if len(mask) == 1:
            nodes, used, steps, roots = append_row(jnp.int32(0), carry)
        else:
            nodes, used, steps, roots = loop(len(mask), append_row, carry, (mask, stacks))
        arrays = dataclasses.replace(arrays, nodes=nodes, recent_nodes=used, recent_steps=steps)
        return arrays, roots

    def _to_entries(self, arrays: PyTree, appends: Appends) -> Entries:
        arrays, roots = self._appended(self._store, arrays, appends)
        ends, room = _node_ends(arrays, roots), self._store.length - self._store.window
        return arrays, jnp.split(roots, self.num_stacks, 2), (Usage(ends[:-1], ends[1:], room),)

    def usage(self, arrays: PyTree, record: Array, env: Array) -> list[Usage]:
        begin, store = int32(self._first_root(arrays, record, env)[..., 0]), self._store
        of_nodes = Usage(begin, take(arrays.nodes.end, env), store.length - store.window)
        return [*super().usage(arrays, record, env), of_nodes]

    def _to_frames(self, arrays: PyTree, entries: PyTree, env: Array) -> PyTree:
        tiles = self._store.read(arrays.nodes, entries.reshape(env.size, -1), env.ravel())
        return jax.tree.map(lambda x: x.reshape(env.shape + x.shape[1:]), self._tiling.join(tiles))

    def _first_root(self, arrays: Frames, record: Array, env: Array) -> Array:
        return self._entries_at(
            arrays, env, wrap(self._first_slot(arrays, record, env), self.length)
        )

    def has_room(
        self, arrays: PyTree, values: list[PyTree], plan: WritePlan, oldest: Array
    ) -> Array:
        store, env = self._store, arange(self.num_envs)
        appends = self._appends(arrays, values, plan)
        first = self._oldest_after(arrays, appends, plan, oldest)
        root = self._first_root(arrays, arrays.end + first, env)
        in_use = jnp.where(first < 0, store.age(arrays.nodes, root, env), 0)[None]
        if plan.num_rows > 1:  # Only compressing the earlier rows tells how much room they take.
            trial = TrialStore(store, arrays.nodes, plan.num_rows - 1)
            earlier = jax.tree.map(lambda x: x[:-1], appends._replace(newest=None))
            tried = self._appended(trial, dataclasses.replace(arrays, nodes=trial.init()), earlier)
            in_use += _node_ends(*tried) - arrays.nodes.end[None]
        fits = in_use + store.tree.step_nodes <= store.length - store.window
        is_empty = (plan.before.size[None] + delayed(plan.added, jnp.zeros_like(first))) == 0
        return super().has_room(arrays, values, plan, oldest) & (fits | is_empty)

    @property
    def _nodes_per_age(self) -> int:
        """In a checkpoint. With this many, the nodes cover about as many ages as the steps do."""
        return -(-self._store.length // self.length)

    def save_head(self, arrays: PyTree, oldest: Array, num_steps: Array) -> Saved:
        saved = super().save_head(arrays, oldest, num_steps)
        root = self._first_root(arrays, arrays.end - saved["num_entries"], arange(self.num_envs))
        saved |= self._store.save_head(arrays.nodes, root)
        groups = (saved["num_nodes"] - 1) // self._nodes_per_age + 1
        recent = {"recent_nodes": arrays.recent_nodes, "recent_steps": arrays.recent_steps}
        return saved | recent | {"num_entries_of_nodes": groups}

    def load_head(self, arrays: PyTree, saved: Saved) -> Frames:
        nodes = self._store.load_head(arrays.nodes, saved)
        recent = {"recent_nodes": saved["recent_nodes"], "recent_steps": saved["recent_steps"]}
        return super().load_head(dataclasses.replace(arrays, nodes=nodes, **recent), saved)

    def save_chunk(self, arrays: PyTree, head: Saved, at: Position) -> Saved:
        # These arrays are empty. Their shapes and dtypes show `restore` what the nodes encode.
        frames = with_axes((*at.age.shape, 0), self.spec)
        values = {"values": jax.tree.map(lambda x: to_bits(jnp.zeros_like(x)), frames)}
        nodes = self._store.save_chunk(arrays.nodes, head, at.age, self._nodes_per_age)
        return super().save_chunk(arrays, head, at) | nodes | values

    def load_chunk(self, arrays: PyTree, saved: Saved, at: Position) -> PyTree:
        store = self._wide_store(arrays.saved_window) if arrays.saved_window else self._store
        nodes = store.load_chunk(arrays.nodes, saved, at.age)
        return super().load_chunk(dataclasses.replace(arrays, nodes=nodes), saved, at)

    def _wide_store(self, window: int) -> NodeStore:
        """Holds as many frames as the usual store, whose pointers reach back further."""
        size = self.size._replace(length=self._store.length + window)
        return NodeStore(self._store.tree, size, window)

    def shrinking(self, arrays: PyTree, saved_steps: int | None) -> PyTree:
        if saved_steps is None:
            return self._compressed_again(arrays) if arrays.saved_window else arrays
        # A larger buffer may have had a wider window. Its frames must then be compressed again.
        if (window := self._budget.widest_window_at(saved_steps)) == self._store.window:
            return arrays
        nodes = self._wide_store(window).init()
        return dataclasses.replace(arrays, nodes=nodes, saved_window=window)

    def _compressed_again(self, arrays: PyTree) -> PyTree:
        wide, store, env = self._wide_store(arrays.saved_window), self._store, arange(self.num_envs)
        lost = jnp.uint32(2**32 - 1 - store.length)  # A position that has already left the store.

        def compress_again(i: Array, carry: PyTree) -> PyTree:
            (nodes, values), slot = carry, wrap(arrays.cursor + i, self.length)
            old = self._entries_at(arrays, env, slot)
            is_loaded = wide.age(arrays.nodes, old, env) <= store.length
            tiles = wide.read(arrays.nodes, old, env)
            nodes, new = store.append(nodes, tiles[:, None], is_loaded[:, None])
            root = jnp.where(is_loaded[:, None], new[:, 0], lost)
            return nodes, self.table.write_tree(values, root, env, slot, jnp.ones_like(is_loaded))

        nodes, values = loop(self.length, compress_again, (store.init(), self.table.init()), arrays)
        return dataclasses.replace(arrays, nodes=nodes, values=values, saved_window=None)
