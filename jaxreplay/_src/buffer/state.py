"""A buffer's state."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax

from jaxreplay._src.base import Array, PyTree, serialization
from jaxreplay._src.base.arrays import is_key, nbytes, saturating_add
from jaxreplay._src.base.display import Row, Summarized, array_type, known, size_in_words
from jaxreplay._src.buffer import routing
from jaxreplay._src.compute.packing import pack, unpack
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.rings import Ring, StartList
from jaxreplay._src.steps import Schema, show
from jaxreplay._src.storage.part import large_arrays
from jaxreplay._src.storage.storage import StorageArrays

COUNTERS = (
    "dropped_steps",
    "stale_updates",
    "rejected_priorities",
    "unshared_steps",
    "lost_episodes",
    "alpha_mismatches",
)

# Raise this whenever the same settings give arrays with other meanings. Orbax, Flax and pickle
# save the arrays as they are, so they must then refuse the states of earlier releases.
_LAYOUT = 2
_ARRAYS = ("ring", "arrays", "listed", "sampler_state", "counters", "words")

# The static settings of a buffer: each argument's name, with its value as text.
Signature = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True, repr=False)
class State(Summarized):
    """Everything that a buffer stores, as a pytree of arrays.

    Get one from `Buffer.init`. You can carry it through `scan`, donate it and `vmap` over it. Use
    this class in annotations; its attributes are not part of the API.
    """

    # On an accelerator, and inside a `Stateful`, the small arrays of all the other attributes are
    # packed into `words`. Operations get them unpacked.

    ring: Ring
    arrays: StorageArrays
    listed: StartList | None
    sampler_state: PyTree
    counters: dict[str, Array]
    words: Array | None
    schema: Schema
    signature: Signature
    keys: tuple[str, ...]  # The pytree key of each attribute above that holds arrays.
    obstacles: routing.Obstacles

    def __getstate__(self) -> dict[str, Any]:
        attributes = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return attributes | {"layout": _LAYOUT}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        names = {field.name for field in dataclasses.fields(self)}
        if saved.pop("layout", None) != _LAYOUT or saved.keys() != names:
            raise ValueError(
                "This state was pickled by a release of jaxreplay with another memory layout. Load "
                "it with that release, and write it with `jaxreplay.save`, whose files open in all."
            )
        for path, leaf in zip(saved["schema"].paths, saved["schema"].leaves, strict=True):
            if not is_key(leaf) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
                raise ValueError(
                    f"This state holds `{show(path)}` as {leaf.dtype}, which unpickling would cut "
                    "to 32 bits. Turn on `jax_enable_x64` first."
                )
        vars(self).update(saved)

    @property
    def small_array(self) -> Array:
        """A vector that shows where the state is, whether it is traced, and any leading axes."""
        return self.ring.end if self.words is None else self.words

    @property
    def is_donated(self) -> bool:
        # A `Stateful` donates the large arrays but only copies of the small ones, so check both.
        return any(
            not isinstance(x, jax.core.Tracer) and isinstance(x, Array) and x.is_deleted()
            for x in (self.small_array, *self.arrays.records[:1])
        )

    @property
    def has_priorities(self) -> bool:
        return self.sampler_state is not None

    def on_host(self) -> "State | None":
        """Returns it with readable small arrays, or None if it is traced, donated or remote."""
        words = known(self.small_array)
        return None if words is None else self if self.words is None else unpack(self, words)

    def unpacked(self) -> "State":
        if self.words is None:
            return self
        return unpack(dataclasses.replace(self, words=None), self.words)

    def packed(self, *, even_on_cpu: bool = False) -> "State":
        platform = self.ring.platform
        if self.words is not None or not (platform.joins_arrays or even_on_cpu):
            return self
        rest, words = pack(self)
        return dataclasses.replace(rest, words=platform.computed_once(words))

    def _summary(self) -> tuple[str, list[Row]]:
        on_host = self.on_host() or self
        built, size = dict(self.signature), known(on_host.ring.size)
        title = f"State of {built['capacity']} steps"
        if size is not None:
            slots = size.size * self.ring.length
            title = f"State: {size.sum():,} of {slots:,} steps ({size.sum() / slots:.0%})"
        if all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self)):
            title += f", {size_in_words(nbytes(self))}"
        if self.is_donated:
            title += ", donated and no longer usable"
        fields = zip(self.schema.paths, self.schema.leaves, strict=True)
        rows: list[Row] = [(show(path), array_type(leaf)) for path, leaf in fields]
        rows += [*on_host.arrays.summary(), ("runs on", routing.in_words(self))]
        counts = {name: known(number) for name, number in on_host.counters.items()}
        return title, rows + [
            (f"! {name}", f"{n.sum():,}") for name, n in counts.items() if n is not None and n.any()
        ]

    def large_arrays(self) -> Iterator[tuple[str, PyTree]]:
        """The leaves that grow with the capacity, each with a name that a user would know."""
        stored, num_stacked = self.arrays, len(self.small_array.shape) - 1
        yield from zip(stored.record_names, stored.records, strict=True)
        parts = *stored.held, self.sampler_state, self.listed
        for name, part in zip((*stored.held_names, "priorities", "starts"), parts, strict=True):
            yield from ((name, array) for array in large_arrays(part, num_stacked))

    def counted(self, **more: Array | None) -> "State":
        """Returns the state with these amounts added to its counters."""
        sums = {k: saturating_add(self.counters[k], n) for k, n in more.items() if n is not None}
        return dataclasses.replace(self, counters=self.counters | sums)


def map_states(function: Callable[[State], State], result: PyTree) -> PyTree:
    """Applies `function` to a result if that is a state, or to each state in a tuple."""
    if type(result) is tuple:
        return tuple(map_states(function, part) for part in result)
    return function(result) if isinstance(result, State) else result


def pytree_keys(
    schema: Schema, signature: Signature, platform: Platform, encodings: tuple[str, ...]
) -> tuple[str, ...]:
    """Orbax and Flax compare only key paths. So these hold all that gives the arrays a meaning."""
    types = [(leaf.shape, str(leaf.dtype)) for leaf in schema.leaves]
    meaning = _LAYOUT, signature, dataclasses.astuple(platform), schema.paths, types, encodings
    fingerprint = hashlib.sha256(repr(meaning).encode()).hexdigest()[:12]
    # Orbax may use a key in a file's name.
    names = re.sub(r"[^\w-]", "_", "-".join(schema.numbered), flags=re.ASCII)[:100]
    return tuple(f"{names if name == 'arrays' else name}-{fingerprint}" for name in _ARRAYS)


def _flatten(state: State) -> tuple[list[PyTree], Hashable]:
    fixed = state.schema, state.signature, state.keys, state.obstacles
    return [getattr(state, name) for name in _ARRAYS], fixed


def _flatten_with_keys(state: State) -> tuple[Iterable[tuple[Any, PyTree]], Hashable]:
    arrays, fixed = _flatten(state)
    return list(zip(map(jax.tree_util.DictKey, state.keys), arrays, strict=True)), fixed


def _unflatten(fixed: Any, arrays: Iterable[PyTree]) -> State:
    return State(*arrays, *fixed)


jax.tree_util.register_pytree_with_keys(State, _flatten_with_keys, _unflatten, _flatten)
serialization.register(State)
