"""The view in which an item is a run of consecutive steps."""

import dataclasses
from typing import Literal

from jaxreplay._src.base import Array, Fields, Schema
from jaxreplay._src.base.arrays import INT32_MAX
from jaxreplay._src.base.settings import field_names, one_of, settings, static, whole_number
from jaxreplay._src.rings import Position, Starts
from jaxreplay._src.rings.starts import CrossingWindows, FullWindows, PaddedWindows
from jaxreplay._src.storage.storage import StoredSteps
from jaxreplay._src.views.base import Item, View, read_run

Boundary = Literal["cross", "pad", "drop"]
_RULES: dict[str, type[Starts]] = {
    "cross": CrossingWindows,
    "pad": PaddedWindows,
    "drop": FullWindows,
}


@settings
class Sequences(View):
    """Each item is `length` consecutive steps of one env, for batches of `[B, length]`.

    `batch.mask` marks real steps, and `batch.first` an episode's first step, where a recurrent
    state must be reset. With a stride and a stored recurrent state, this is the replay of R2D2
    ([Kapturowski et al., 2019](https://openreview.net/forum?id=r1lyTjAqYX)).

    Attributes:
      length: the number of steps in an item.
      stride: the number of steps between starts. It counts from the env's first step with
        `boundary="cross"`, and otherwise from each episode's first step.
      boundary: what happens at an episode's end. `"cross"` goes on into the next episode, `"pad"`
        stops and pads with zeros, and `"drop"` keeps only the sequences that fit in one episode.
      start_fields: fields to return only for the first step, such as a recurrent state. They are in
        `batch.start[name]`, and are `None` in `batch.data`. With `boundary="cross"` and a stride
        above 1, they are stored only at starts, so they are `None` in other views too.

    Examples:
      >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Sequences(3, stride=2))
      >>> state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(6)})
      >>> buffer.get(state, jaxreplay.Index(env=0, t=[0, 2])).data["x"].tolist()
      [[0, 1, 2], [2, 3, 4]]
    """

    length: int = static(whole_number)
    _: dataclasses.KW_ONLY
    stride: int = static(whole_number, most=INT32_MAX, default=1)
    boundary: Boundary = static(one_of, choices=tuple(_RULES), default="cross")
    start_fields: tuple[str, ...] = static(field_names, default=())

    reads_runs = True
    saved_as = ("Sequences", "length", "stride", "boundary", "start_fields")

    def starts(self, fields: Fields) -> Starts:
        return _RULES[self.boundary](self.length, self.stride)

    @property
    def crosses_episodes(self) -> bool:
        return self.boundary == "cross"

    @property
    def sparse_fields(self) -> dict[str, int]:
        is_sparse = self.crosses_episodes and self.stride > 1
        return dict.fromkeys(self.start_fields if is_sparse else (), self.stride)

    @property
    def batch_kind(self) -> str:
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

    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        if self.boundary == "pad":
            length = steps.run_length(at, self.length)
            complete = (length == self.length) | steps.marks(steps.ring.later(at, length - 1)).done
        else:
            length, complete = None, at.age >= self.length
        if self.boundary == "drop":
            last = steps.ring.later(at, self.length - 1)
            complete &= steps.marks(last).episode == steps.marks(at).episode

        data, extras = read_run(steps, at, self.length, length)
        for name in self.start_fields:
            data[name] = None
            extras.setdefault("start", {})[name] = steps.field(name, at)
            complete &= steps.has(name, at)
        return Item(data, complete, extras)
