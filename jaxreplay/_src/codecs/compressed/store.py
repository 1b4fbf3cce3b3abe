"""A ring of nodes for each env, in which a frame is a tree that shares nodes with earlier frames.

A node is a few 32-bit words: a tile, or 16-bit pointers to other nodes. A hash table finds a recent
node with the same words, which is then used again. That works on every level of the tree, so an
unchanged part of the picture costs nothing, and neither does a sprite that was seen lately. The
words themselves are compared, so a hash collision costs room and never changes a value.

A pointer is a node's position in its env's stream, modulo 2^16. It reaches back at most `window`
nodes from where its step began to write. So a frame is intact while that window is still stored.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array, pytree
from jaxreplay._src.base.arrays import (
    INT32_MAX,
    arange,
    count,
    int32,
    put,
    select,
    take,
    wrap,
    zeroed,
)
from jaxreplay._src.base.jax_internals import NO_WRAPPING
from jaxreplay._src.rings import GridSize, grid_for
from jaxreplay._src.storage import Saved

POINTER_RANGE = 2**16
_LOW_HALF = POINTER_RANGE - 1


@dataclasses.dataclass(frozen=True)
class TreeShape:
    """The shape of each frame's tree. It is part of the checkpoint format."""

    num_tiles: int
    words: int  # In a node.
    frames_per_step: int  # The most frames that one step stores.

    @property
    def levels(self) -> list[int]:
        """The number of nodes on each level, from the tiles up. The root points to the last."""
        sizes = [self.num_tiles]
        while sizes[-1] > 2 * self.words:
            sizes.append(-(-sizes[-1] // (2 * self.words)))
        return sizes

    @property
    def root_words(self) -> int:
        """A root holds the position at which its step began to write, and then its pointers."""
        return 1 + -(-self.levels[-1] // 2)

    @property
    def frame_nodes(self) -> int:
        return sum(self.levels)

    @property
    def step_nodes(self) -> int:
        """The most nodes that one step appends."""
        return self.frames_per_step * self.frame_nodes

    @property
    def least_nodes(self) -> int:
        """The fewest nodes that a step appends. It bounds how many steps one write can evict."""
        return -(-self.frame_nodes // 128)

    @property
    def widest_window(self) -> int:
        return POINTER_RANGE - self.step_nodes


@pytree
class Nodes:
    words: Array
    latest: Array  # [E, buckets], a pointer to the latest node with each hash.
    end: Array  # [E], the next node's position, modulo 2^32.
    cursor: Array  # [E], the next node's slot.


def _hashes(nodes: Array) -> Array:
    """Returns a 16-bit hash of each `[..., words]` node."""
    salts = np.random.RandomState(0).randint(0, 2**32, nodes.shape[-1], np.uint32)
    mixed = (nodes + jnp.broadcast_to(salts, nodes.shape)) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
    total = (mixed ^ (mixed >> 13)).sum(-1, dtype=jnp.uint32)
    return (total * np.uint32(0xC2B2AE3D)) >> 16


def _bucket(hashes: Array, num_buckets: int) -> Array:
    return int32((hashes * np.uint32(num_buckets)) >> 16)


def _packed(pointers: Array, words: int) -> Array:
    """Puts `[..., n]` pointers into `[..., m, words]` nodes, padded with zeros."""
    padding = [(0, 0)] * (pointers.ndim - 1) + [(0, -pointers.shape[-1] % (2 * words))]
    pairs = jnp.pad(pointers.astype(jnp.uint16), padding)
    return lax.bitcast_convert_type(pairs.reshape(*pointers.shape[:-1], -1, words, 2), jnp.uint32)


def _unpacked(words: Array, number: int) -> Array:
    """Returns the first `number` pointers in each row of `[N, n]` words."""
    halves = lax.bitcast_convert_type(words, jnp.uint16).reshape(len(words), -1)
    return halves[:, :number].astype(jnp.uint32)


class NodeStore:
    """The layout of the rings. The `Nodes` themselves are passed in and out."""

    def __init__(self, tree: TreeShape, size: GridSize, window: int):
        self.tree, self.size, self.length, self.window = tree, size, size.length, window
        self._grid, self._platform = grid_for(size, tree.words), size.platform
        self._num_buckets = -(-window // 256) * 128  # Whole tiles of a TPU.

    def init(self) -> Nodes:
        """An empty store is as if it had been filled with nodes of zeros."""
        num_envs = self.size.num_envs
        latest = jnp.full((num_envs, self._num_buckets), _LOW_HALF, jnp.int32)
        end, cursor = (jnp.zeros(num_envs, jnp.int32) for _ in range(2))
        return Nodes(jnp.zeros(self._grid.shape, jnp.uint32), latest, end, cursor)

    def _envs(self, like: Array) -> Array:
        return jnp.broadcast_to(arange(self.size.num_envs)[:, None], like.shape[:2])

    def _near(self, slot: Array) -> Array:
        """As `wrap`, but faster, for slots less than one lap out of range."""
        slot = jnp.where(slot < 0, slot + self.length, slot)
        return jnp.where(slot >= self.length, slot - self.length, slot)

    def at_age(self, nodes: Nodes, age: Array) -> Array:
        """Returns the nodes of `[E, n]` ages. The newest has age 1."""
        slot = self._near(nodes.cursor[:, None] - jnp.clip(age, 1, self.length))
        return self._grid.read(nodes.words, self._envs(age), slot, 0, self.tree.words)

    def _written(self, nodes: Nodes, new: Array, offset: Array, mask: Array, shown: Array) -> Nodes:
        """Puts `[E, n]` nodes at offsets from the end. Those in `shown` enter the hash table."""
        env, slot = self._envs(mask), self._near(nodes.cursor[:, None] + offset)
        words = self._grid.write(nodes.words, env, slot, mask, 0, new)
        bucket = jnp.where(shown, _bucket(_hashes(new), self._num_buckets), self._num_buckets)
        # The latest node must win, so that the table can be built again from a checkpoint's nodes.
        pointer = (nodes.end[:, None] & _LOW_HALF) + POINTER_RANGE + offset
        place = put(nodes.latest, (env, bucket), jnp.int32(0)).at[env, bucket]
        return Nodes(words, place.max(pointer, mode="drop", **NO_WRAPPING), nodes.end, nodes.cursor)

    def _place(self, nodes: Nodes, new: Array, mask: Array, used: Array) -> tuple[Array, Array]:
        """Finds a place for `[E, n]` nodes, after the `used` that this step has already appended.

        Returns their offsets from the end, negative for a stored node, and which to append.
        """
        env, hashes, number = self._envs(mask), _hashes(new), mask.shape[1]
        latest = take(nodes.latest, (env, _bucket(hashes, self._num_buckets)))
        age = ((nodes.end[:, None] - 1 - latest) & _LOW_HALF) + 1
        is_stored = (age <= self.window) & (self.at_age(nodes, age) == new).all(-1)
        # Otherwise a GPU might read the store again in the kernel that writes it, and need a copy.
        age, is_new = self._platform.computed_once((age, mask & ~is_stored))

        # A second, temporary table finds the new nodes that are equal to each other.
        own, bucket = jnp.broadcast_to(arange(number)[None], mask.shape), _bucket(hashes, number)
        firsts = jnp.full_like(bucket, number - 1).at[env, jnp.where(is_new, bucket, number)]
        first = take(firsts.min(own, mode="drop", **NO_WRAPPING), (env, bucket))
        first = jnp.where((take(new, (env, first)) == new).all(-1), first, own)
        appends = is_new & (first == own)
        offset = used[:, None] + self._platform.running_sum(appends.T).T - 1
        return jnp.where(is_new, take(offset, (env, first)), -age), appends

    def append(self, nodes: Nodes, tiles: Array, mask: Array) -> tuple[Nodes, Array]:
        """Stores one step's `[E, F, num_tiles, words]` frames where `mask`, `[E, F]`, is true.

        Returns the new arrays, and each frame's root, as uint32 `[E, F, root_words]`.
        """
        tree, level, used, parts = self.tree, tiles, jnp.zeros_like(nodes.end), []
        for size in tree.levels:
            new = level.reshape(len(mask), -1, tree.words)
            offset, appends = self._place(nodes, new, jnp.repeat(mask, size, 1), used)
            parts.append((new, offset, appends))
            used += count(appends, 1)
            pointers = ((nodes.end[:, None] + offset) & _LOW_HALF).reshape(*mask.shape, size)
            level = _packed(pointers, tree.words)
        start = jnp.broadcast_to(nodes.end[:, None, None], (*mask.shape, 1)).astype(jnp.uint32)
        roots = jnp.concatenate([start, level[:, :, 0, : tree.root_words - 1]], -1)

        offset = used[:, None] + arange(tree.least_nodes)[None]
        pads = mask.any(1)[:, None] & (offset < tree.least_nodes)
        parts.append((jnp.zeros((*pads.shape, tree.words), jnp.uint32), offset, pads))
        new, offset, appends = (jnp.concatenate(part, 1) for part in zip(*parts, strict=True))
        used += count(pads, 1)
        stored = self._written(nodes, new, offset, appends, appends)
        cursor = wrap(nodes.cursor + used, self.length)
        return dataclasses.replace(stored, end=nodes.end + used, cursor=cursor), roots

    def age(self, nodes: Nodes, root: Array, env: Array) -> Array:
        """The number of nodes that were appended since the step of each root began."""
        return take(nodes.end, env) - int32(root[..., 0])

    def read(self, nodes: Nodes, root: Array, env: Array) -> Array:
        """Returns `[N, num_tiles, words]` for `[N]` roots."""
        tree, words = self.tree, root[:, 1:]
        age = jnp.clip(self.age(nodes, root, env) + self.window, 0, self.length)
        first_slot = self._near(take(nodes.cursor, env) - age)[:, None].astype(jnp.uint32)
        first_position = root[:, :1] - self.window
        for size in reversed(tree.levels):
            slot = first_slot + ((_unpacked(words, size) - first_position) & _LOW_HALF)
            # Unsigned, so a slot that needs no wrapping becomes huge when the length is taken off.
            slot = int32(jnp.minimum(slot, slot - self.length))
            slot = self._platform.before_a_large_gather(slot)
            envs = jnp.broadcast_to(env[:, None], slot.shape)
            words = self._grid.read(nodes.words, envs, slot, 0, tree.words).reshape(len(env), -1)
        return words.reshape(len(env), tree.num_tiles, tree.words)

    def save_head(self, nodes: Nodes, oldest_root: Array) -> Saved:
        needed = self.age(nodes, oldest_root, arange(self.size.num_envs)) + self.window
        return {"nodes_end": nodes.end, "num_nodes": needed}

    def load_head(self, nodes: Nodes, saved: Saved) -> Nodes:
        latest = nodes.latest + (saved["nodes_end"][:, None] & _LOW_HALF)
        return dataclasses.replace(nodes, latest=latest, end=saved["nodes_end"])

    def _ages(self, group: Array, size: int) -> Array:
        """Returns `[E, width * size]`, the ages of the nodes in groups of `size`, oldest first."""
        group = jnp.minimum(group, INT32_MAX // size)
        return (group[..., None] * size - arange(size)[None, None]).reshape(len(group), -1)

    def save_chunk(self, nodes: Nodes, head: Saved, group: Array, size: int) -> Saved:
        """Saves `size` nodes for each of the `[E, width]` ages in `group`."""
        age = self._ages(group, size)
        words = zeroed(age <= head["num_nodes"][:, None], self.at_age(nodes, age))
        return {"nodes": words.reshape(*group.shape, size, self.tree.words)}

    def load_chunk(self, nodes: Nodes, saved: Saved, group: Array) -> Nodes:
        age = self._ages(group, saved["nodes"].shape[2])
        words = saved["nodes"].reshape(*age.shape, self.tree.words)
        return self._written(nodes, words, -age, age <= self.length, age <= self.window)


class TrialStore(NodeStore):
    """Finds how many nodes some steps would append to a store, which it only reads.

    Its own ring holds just the new nodes, so it is small however large that store is.
    """

    def __init__(self, store: NodeStore, stored: Nodes, num_steps: int):
        step_nodes = store.tree.step_nodes
        length = min(num_steps * step_nodes, store.window + step_nodes)
        super().__init__(store.tree, store.size._replace(length=length), store.window)
        self._store, self._stored = store, stored

    def init(self) -> Nodes:
        return dataclasses.replace(super().init(), latest=self._stored.latest, end=self._stored.end)

    def at_age(self, nodes: Nodes, age: Array) -> Array:
        stored_age = age - (nodes.end - self._stored.end)[:, None]
        stored = self._store.at_age(self._stored, stored_age)
        return select(stored_age > 0, stored, super().at_age(nodes, age))
