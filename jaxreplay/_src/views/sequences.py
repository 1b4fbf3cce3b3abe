"""The view in which an item is a run of consecutive steps."""

import dataclasses
from typing import Literal, get_args

import jax.numpy as jnp

from jaxreplay._src.base import Array, static
from jaxreplay._src.base.arrays import INT32_MAX
from jaxreplay._src.base.settings import field_names, one_of, settings, whole_number
from jaxreplay._src.rings import Position, Starts
from jaxreplay._src.rings.starts import CrossingWindows, FullWindows, PaddedWindows
from jaxreplay._src.steps import Fields, Schema
from jaxreplay._src.storage import StoredSteps
from jaxreplay._src.views.base import Fill, Item, View, history_before, read_run

Boundary = Literal["cross", "pad", "drop"]
_RULES: dict[str, type[Starts]] = {
    "cross": CrossingWindows,
    "pad": PaddedWindows,
    "drop": FullWindows,
}


@settings
class Sequences(View):
    """Each item is `length` consecutive steps of one env, for batches of `[B, before + length]`.

    `batch.mask` marks real steps, and `batch.first` an episode's first step, where a recurrent
    state must be reset. It is `None` if the steps have a field such as `done`, but no episode flags
    that `Fields` names. With a stride and a stored recurrent state, this is the replay of R2D2
    ([Kapturowski et al., 2019](https://openreview.net/forum?id=r1lyTjAqYX)).

    Attributes:
      length: the number of steps in an item, from its start on.
      before: how many steps of history precede the start, which is then at position `before` of
        `batch.data`. `batch.index` names the start. An item is no longer drawable once any of its
        history is overwritten.
      stride: the number of steps between starts. It counts from the env's first step with
        `boundary="cross"`, and otherwise from each episode's first step.
      boundary: what happens at either end of an episode. `"cross"` goes on into the next or the
        previous one, `"pad"` stops and pads, and `"drop"` keeps only the sequences that fit in one.
      fill: with `boundary="pad"`, the padding: `"zeros"`, or `"edge"` for the nearest real step.
      start_fields: fields to return only for the start, such as a recurrent state. They are in
        `batch.start[name]`, and are `None` in `batch.data`. With `boundary="cross"` and a stride
        above 1, they are stored only at starts, so they are `None` in other views too.

    Examples:
      >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Sequences(3, stride=2))
      >>> state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(6)})
      >>> buffer.get(state, jaxreplay.Index(env=0, t=[0, 2])).data["x"].tolist()
      [[0, 1, 2], [2, 3, 4]]
      >>> history = jaxreplay.Sequences(1, before=2)
      >>> buffer.get(state, jaxreplay.Index(env=0, t=[3]), view=history).data["x"].tolist()
      [[1, 2, 3]]
    """

    length: int = static(whole_number)
    _: dataclasses.KW_ONLY
    before: int = static(whole_number, minimum=0, default=0)
    stride: int = static(whole_number, most=INT32_MAX, default=1)
    boundary: Boundary = static(one_of, choices=tuple(_RULES), default="cross")
    fill: Fill = static(one_of, choices=get_args(Fill), default="zeros")
    start_fields: tuple[str, ...] = static(field_names, default=())

    reads_runs = True
    _saved_as = "Sequences length stride boundary start_fields before fill"

    def starts(self, fields: Fields) -> Starts:
        return _RULES[self.boundary](self.length, self.stride, self.before)

    @property
    def crosses_episodes(self) -> bool:
        return self.boundary == "cross"

    @property
    def sparse_fields(self) -> dict[str, int]:
        is_sparse = self.crosses_episodes and self.stride > 1
        return dict.fromkeys(self.start_fields if is_sparse else (), self.stride)

    @property
    def batch_kind(self) -> str:
        size = f"{self.length}, before={self.before}" if self.before else self.length
        return f"Sequences({size}) with start_fields={sorted(self.start_fields)}"

    def check(self, schema: Schema) -> None:
        if not self.crosses_episodes:
            schema.require_flags(f'Sequences with boundary="{self.boundary}"')
        for name in self.start_fields:
            schema.find((name,), "`start_fields`")
            if name in (*schema.flags, schema.fields.reward):
                raise ValueError(
                    f"`{name}` is needed at every step. Remove it from `start_fields`."
                )

    def check_intent(self, schema: Schema) -> None:
        if self.fill == "edge" and self.boundary != "pad":
            raise ValueError(
                f'`fill="edge"` has no effect, since `boundary="{self.boundary}"` never pads. Pass '
                '`boundary="pad"` to stop at the ends of an episode, or remove `fill`.'
            )

    def _real_steps(self, steps: StoredSteps, at: Position) -> tuple[tuple[Array, Array], Array]:
        """Returns the range of offsets that are in the episode, and whether all are stored."""
        ring, length = steps.ring, steps.run_length(at, self.length)
        complete = (length == self.length) | steps.marks(ring.later(at, length - 1)).done
        if not self.before:
            return (jnp.zeros_like(length), length), complete
        history, has_history = history_before(steps, at, self.before)
        return (-history, length), complete & has_history

    def _is_whole(self, steps: StoredSteps, at: Position) -> Array:
        first, last = (steps.ring.later(at, n) for n in (-self.before, self.length - 1))
        is_stored = steps.ring.holds(first) & (last.age >= 1)
        if self.crosses_episodes:
            return is_stored
        return is_stored & (steps.marks(first).episode == steps.marks(last).episode)

    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        is_padded, offsets = self.boundary == "pad", range(-self.before, self.length)
        real, complete = (
            self._real_steps(steps, at) if is_padded else (None, self._is_whole(steps, at))
        )
        data, extras = read_run(steps, at, offsets, real, repeats_edges=self.fill == "edge")
        for name in self.start_fields:
            data[name] = None
            extras.setdefault("start", {})[name] = steps.field(name, at)
            complete &= steps.has(name, at)
        return Item(data, complete, extras)
