"""Moves arguments to the state's device, and batches to the learner's."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.arrays import is_key
from jaxreplay._src.base.jax_internals import on_one_device
from jaxreplay._src.compute.packing import Packed, unpack
from jaxreplay._src.compute.platforms import is_host
from jaxreplay._src.mixture.mixture import States
from jaxreplay._src.stateful.programs import PackedBatch
from jaxreplay._src.steps import Index
from jaxreplay._src.steps.batch import with_notes_of


def check_batch_device(value: object) -> None:
    if not (value is None or isinstance(value, jax.Device | Sharding)):
        raise ValueError(
            "`batch_device` must be a device, such as `jax.devices()[0]`, or a sharding, such as "
            f"`jax.NamedSharding(mesh, PartitionSpec('data'))`, got {value!r:.80}."
        )
    if len(getattr(value, "spec", ())) > 1:
        raise ValueError(
            "`batch_device` is used for every array of a batch, and they share only their first "
            f"axis. Give it a `PartitionSpec` with at most one entry, got {value}."
        )


class Transfers:
    def __init__(self, states: States, batch_device: jax.Device | Sharding | None):
        self.batch_device = batch_device
        self._home = next(iter(states.values())).small_array.sharding
        self._devices = self._home.device_set
        if isinstance(self._home, jax.NamedSharding):
            self._home = jax.NamedSharding(self._home.mesh, jax.sharding.PartitionSpec())
        self.is_on_host = len(self._devices) == 1 and all(map(is_host, self._devices))
        self.packs_batches = self.is_on_host and batch_device is not None
        is_device = isinstance(batch_device, jax.Device)
        self._target: Any = on_one_device(batch_device) if is_device else batch_device
        self._unpack = jax.jit(unpack, out_shardings=self._target)

    def _is_elsewhere(self, leaf: PyTree) -> bool:
        # On old versions of JAX, a key that wraps a NumPy array has no sharding.
        if isinstance(leaf, jax.core.Tracer) or not hasattr(leaf, "sharding"):
            return False
        if leaf.sharding == self._home:
            return False
        devices = leaf.sharding.device_set
        return leaf.committed if devices < self._devices else devices != self._devices

    def _moved(self, value: PyTree) -> PyTree:
        if isinstance(value, Index):
            return with_notes_of(value, jax.tree.map(self._moved, value))
        if not self._is_elsewhere(value):
            return value
        if is_key(value) or value.weak_type:
            return jax.device_put(value, self._home)
        return np.array(value)  # Then a small write can be deferred, and join the next `sample`.

    def to_state(self, tree: PyTree) -> PyTree:
        """Returns `tree` with no array on other devices than the state's."""
        for leaf in jax.tree.leaves(tree):
            if type(leaf) is not np.ndarray and self._is_elsewhere(leaf):
                return jax.tree.map(self._moved, tree, is_leaf=lambda x: isinstance(x, Index))
        return tree

    def check_rows(self, name: str, number: int) -> None:
        """Call it before making a batch, which may use up items or an allowance."""
        if not isinstance(self.batch_device, Sharding):
            return
        try:
            self.batch_device.shard_shape((number,))
        except ValueError:
            raise ValueError(
                f"`{name}` gives {number} rows, which `batch_device` can't split evenly: "
                f"{self.batch_device}. Make it a multiple of the number of devices along that axis."
            ) from None

    def to_learner(self, batch: PyTree) -> PyTree:
        """Returns a batch, or any other arrays with a row for each item, on `batch_device`."""
        if not isinstance(batch, PackedBatch):
            return batch if self.batch_device is None else jax.device_put(batch, self._target)
        # NumPy views of the host's arrays move faster than the arrays themselves do.
        places = [x for x in batch.leaves if isinstance(x, Packed)]
        small = iter(self._unpack(places, np.asarray(batch.words)))
        arrays = [x if is_key(x) else np.asarray(x) for x in jax.tree.leaves(batch.leaves)]
        large = iter(jax.device_put(arrays, self._target))
        leaves = (next(small if isinstance(x, Packed) else large) for x in batch.leaves)
        return batch.structure.treedef.unflatten(leaves)
