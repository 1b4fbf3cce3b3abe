"""The buffer on one device: its settings, and the checks on them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxreplay._src.base import static
from jaxreplay._src.base.display import Row, Summarized, as_data, describe
from jaxreplay._src.base.settings import boolean, normalize, settings, whole_number
from jaxreplay._src.buffer import checks
from jaxreplay._src.buffer.checks import parse_codecs
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.methods import BufferMethods
from jaxreplay._src.rings.ring import MAX_LENGTH
from jaxreplay._src.samplers.base import Sampler
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.steps import Fields, show
from jaxreplay._src.storage import BaseCodec, Codecs
from jaxreplay._src.views.base import View
from jaxreplay._src.views.steps import Steps

MAX_CAPACITY = 2**30


@settings
class Buffer(BufferMethods, Summarized):
    """A replay buffer: immutable settings, with pure methods. Each write returns a new `State`.

    In shapes, `E` is `num_envs`, an axis that is absent when that is `None`, and `B` is the batch
    size. A buffer is a pytree whose float settings are leaves, so `vmap` can sweep them.

    Attributes:
      capacity: the number of steps stored over all envs, rounded up to a multiple of `num_envs`.
      num_envs: the number of parallel envs. Each has its own ring of steps.
      view: what one item is: `Steps`, `Transitions`, `Sequences`, `Episodes` or `Hindsight`.
      sampler: how items are sampled: `Uniform`, `Prioritized` or `Recent`.
      codecs: maps a field's name, or a path such as `("obs", "pixels")`, to a codec or a tuple of
        codecs, which encode from left to right. A codec on `obs` covers `next_obs` too.
      fields: where the buffer finds the reward, the episode flags and so on in your steps.
      overwrite: if false, a full ring refuses new steps and counts them. It also ends that env's
        episode, so that no return spans the gap.

    Examples:
      >>> buffer = jaxreplay.Buffer(1000, num_envs=2)
      >>> state = buffer.init({"obs": jnp.zeros(3), "action": 0})
      >>> state = buffer.add(state, {"obs": jnp.ones((2, 3)), "action": [4, 5]})
      >>> buffer.sample(state, jax.random.key(0), 32).data["obs"].shape
      (32, 3)
    """

    capacity: int = static(whole_number)
    _: dataclasses.KW_ONLY
    num_envs: int | None = static(whole_number, default=None)
    view: View = Steps()
    sampler: Sampler = Uniform()
    codecs: Mapping[Any, BaseCodec | Sequence[BaseCodec]] | Codecs | None = static(default=None)
    fields: Fields = static(default=Fields())
    overwrite: bool = static(boolean, default=True)

    _saved_as = "Buffer capacity num_envs view sampler codecs fields overwrite"

    def __post_init__(self) -> None:
        rings = self.num_envs or 1
        length = -(-self.capacity // rings)
        if length > MAX_LENGTH or length * rings > MAX_CAPACITY:
            raise ValueError(
                f"`capacity` can be 2^30 steps in all and 2^28 for each env, got {self.capacity} "
                f"over {rings}. Lower it, or raise `num_envs`."
            )
        checks.is_view(self.view)
        if not isinstance(self.sampler, Sampler):
            raise ValueError(
                f"`sampler` must be `Uniform()`, `Prioritized()` or `Recent(half_life)`, got "
                f"{self.sampler!r}."
            )
        if not isinstance(self.fields, Fields):
            raise ValueError(f"`fields` must be a `Fields(...)`, got {self.fields!r}.")
        checks.ring_holds(self.view, self.view.starts(self.fields).longest, length, rings)
        self.sampler.check(self.view.window)
        normalize(self, capacity=length * rings, codecs=parse_codecs(self.codecs) or None)

    @functools.cached_property
    def _engine(self) -> Engine:
        signature = tuple((k, describe(x)) for k, x in as_data(self).items() if k != "kind")
        parts = self.view, self.sampler, parse_codecs(self.codecs), self.fields
        env_shape = (self.num_envs,) if self.num_envs else ()
        length = self.capacity // math.prod(env_shape)
        return Engine(*parts, env_shape, length, self.overwrite, signature)

    def _summary(self) -> tuple[str, list[Row]]:
        engine, title = self._engine, f"Buffer: {self.capacity:,} steps"
        if self.num_envs:
            title += f" in {self.num_envs} rings of {engine.length:,}"
        if not self.overwrite:
            title += ", never overwritten"
        rows: list[Row] = [("view", repr(self.view)), ("sampler", repr(self.sampler))]
        for path, chain in engine.codecs:
            rows.append((f"codecs[{show(path)}]", ", ".join(map(repr, chain))))
        if self.fields != Fields():
            rows.append(("fields", repr(self.fields)))
        return title, rows
