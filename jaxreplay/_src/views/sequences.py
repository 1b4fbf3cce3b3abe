"""The view in which an item is a run of consecutive steps."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import INT32_MAX
from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.settings import (
    field_names,
    normalize,
    one_of,
    settings,
    static,
    whole_number,
)
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.rings.starts import CrossingWindows, FullWindows, PaddedWindows, Starts
from jaxreplay._src.storage.storage import StoredSteps
from jaxreplay._src.views.base import Item, View, read_run

_RULES: dict[str, type[Starts]] = {
    "cross": CrossingWindows,
    "pad": PaddedWindows,
    "drop": FullWindows,
}


@settings
class Sequences(View):
    """`[B, length]` consecutive steps of one env.

    `batch.mask` marks real steps, and `batch.first` an episode's first step, where a recurrent
    state must be reset.

    Attributes:
      length: the steps in an item.
      stride: the steps between starts, counted from the env's first step under `"cross"`, and
        otherwise from each episode's first step.
      boundary: `"cross"` runs over episode ends, `"pad"` stops there and pads with zeros, and
        `"drop"` gives only full windows inside one episode.
      start_fields: fields that come back once, as `batch.start[name]`, and are `None` in `data`,
        such as a recurrent state. Under `"cross"` they are stored only at starts.

    >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Sequences(3, stride=2))
    >>> state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(6)})
    >>> buffer.get(state, jaxreplay.Index(env=0, t=[0, 2])).data["x"].tolist()
    [[0, 1, 2], [2, 3, 4]]
    """

    length: int = static()
    _: dataclasses.KW_ONLY
    stride: int = static(default=1)
    boundary: Literal["cross", "pad", "drop"] = static(default="cross")
    start_fields: tuple[str, ...] = static(default=())

    reads_runs = True

    def __post_init__(self) -> None:
        normalize(
            self,
            length=whole_number("length", self.length),
            stride=whole_number("stride", self.stride, most=INT32_MAX),
            boundary=one_of("boundary", self.boundary, tuple(_RULES)),
            start_fields=field_names("start_fields", self.start_fields),
        )

    @property
    def starts(self) -> Starts:
        return _RULES[self.boundary](self.length, self.stride)

    @property
    def crosses_episodes(self) -> bool:
        return self.boundary == "cross"

    @property
    def sparse_fields(self) -> dict[str, int]:
        is_sparse = self.crosses_episodes and self.stride > 1
        return dict.fromkeys(self.start_fields if is_sparse else (), self.stride)

    @property
    def form(self) -> str:
        return f"Sequences({self.length}) with start_fields={sorted(self.start_fields)}"

    @property
    def start_names(self) -> tuple[str, ...]:
        return self.start_fields

    def check(self, schema: Schema) -> None:
        if not self.crosses_episodes:
            schema.require_flags(f'Sequences with boundary="{self.boundary}"')
        for name in self.start_fields:
            schema.find((name,), "`start_fields`")
            if name in (*schema.flags, schema.fields.reward):
                raise ValueError(
                    f"`{name}` is needed at every step. Remove it from `start_fields`."
                )

    def read(self, steps: StoredSteps, at: Position, key: jax.Array | None) -> Item:
        if self.boundary == "pad":
            length = steps.run_length(at, self.length)
            complete = (length == self.length) | steps.marks(steps.ring.later(at, length - 1)).done
        else:
            length, complete = None, at.age >= self.length
        if self.boundary == "drop":
            last = steps.ring.later(at, self.length - 1)
            complete = jnp.logical_and(
                complete, steps.marks(last).episode == steps.marks(at).episode
            )

        data, extras = read_run(steps, at, self.length, length)
        for name in self.start_fields:
            data[name] = None
            extras.setdefault("start", {})[name] = steps.field(name, at)
            complete &= steps.has(name, at)
        return Item(data, complete, extras)
