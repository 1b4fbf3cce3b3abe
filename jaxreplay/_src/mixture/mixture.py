"""Several buffers that are sampled as one."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, ArrayLike, PyTree, Scalar, static
from jaxreplay._src.base.arrays import count
from jaxreplay._src.base.display import Row, Summarized, nested
from jaxreplay._src.base.settings import normalize, real_number, settings
from jaxreplay._src.buffer import (
    Buffer,
    Request,
    Sharded,
    State,
    checks,
    engine_of,
    summaries,
    writing,
)
from jaxreplay._src.buffer.operations import record_read
from jaxreplay._src.mixture import mixing
from jaxreplay._src.steps import Batch, Index, inputs
from jaxreplay._src.views.base import View

States = Mapping[str, State]
T = TypeVar("T")


@settings
class Mixture(Summarized):
    """Samples from several buffers as one, such as demonstrations and online experience.

    Its methods are like `Buffer`'s, but take a dict of the buffers' states, which a write returns
    anew. Add steps to each buffer directly. A row's `index.source` is the position of its buffer in
    `buffers`, and its `probability` and `weight` are over the whole mixture. Half-and-half sampling
    is as in RLPD ([Ball et al., 2023](https://arxiv.org/abs/2302.02948)).

    Attributes:
      buffers: a dict of `Buffer`s, or of `Sharded` ones on one mesh, or of both. Their batches
        must have the same fields, shapes and dtypes.
      shares: a dict of numbers. Each buffer then fills a fixed part of every batch, interleaved,
        and the rows of an empty one are invalid. If a share is too small for one row, the parts
        are rounded at random. Without `shares`, the buffers form one pool, which is sampled by
        their numbers of items or, if all are `Prioritized` or all `Recent`, by their masses.

    Examples:
      >>> buffers = {"demos": jaxreplay.Buffer(10), "online": jaxreplay.Buffer(1000)}
      >>> states = {name: b.add(b.init(0), len(name)) for name, b in buffers.items()}
      >>> mixture = jaxreplay.Mixture(buffers, shares={"demos": 0.5, "online": 0.5})
      >>> batch = mixture.sample(states, jax.random.key(0), 4)
      >>> batch.data.tolist(), batch.index.source.tolist()
      ([5, 6, 5, 6], [0, 1, 0, 1])
    """

    buffers: Mapping[str, Buffer | Sharded]
    shares: Mapping[str, float] | tuple[tuple[str, float], ...] | None = static(default=None)
    # JAX sorts a dict's keys, so the order in which the buffers were given is kept here.
    _names: tuple[str, ...] = static(init=False)

    def __post_init__(self) -> None:
        buffers = self.buffers
        is_dict = isinstance(buffers, Mapping) and len(buffers) > 0
        if not is_dict or not all(isinstance(each, Buffer | Sharded) for each in buffers.values()):
            raise ValueError(
                f"`buffers` must be a dict of `Buffer`s or `Sharded` ones, got {buffers!r:.200}."
            )
        normalize(self, buffers=dict(buffers), _names=tuple(buffers))
        engines = {name: engine_of(buffer) for name, buffer in buffers.items()}
        kinds = {name: engine.view.batch_kind for name, engine in engines.items()}
        if len(set(kinds.values())) > 1:
            raise ValueError(
                f"{', and '.join(f'`{name}` gives {kind}' for name, kind in kinds.items())}. One "
                "batch can't hold both: give the buffers views of the same kind and size."
            )
        if len({engine.mesh for engine in engines.values()} - {None}) > 1:
            raise ValueError("`buffers` are on different meshes. Give each `Sharded` the same one.")
        if self.shares is not None:
            normalize(self, shares=self._parsed_shares())
        elif len(samplers := {type(x.sampler).__name__ for x in engines.values()}) > 1:
            first, second, *_ = sorted(samplers)
            raise ValueError(
                f"One pool can't weigh the items of a `{first}` buffer against a `{second}` one's. "
                "Give all buffers the same kind of sampler, or pass `shares`."
            )

    def _parsed_shares(self) -> tuple[tuple[str, float], ...]:
        """`shares` as pairs, which can be hashed. `dataclasses.replace` passes those in again."""
        shares = self.shares
        if isinstance(shares, tuple) and all(isinstance(pair, tuple) for pair in shares):
            shares = dict(shares)
        if not isinstance(shares, Mapping) or set(shares) != set(self._names):
            raise ValueError(
                f"`shares` must be a dict with a number for each of {self._names}, got {shares!r}."
            )
        if any(isinstance(share, jax.core.Tracer) for share in shares.values()):
            raise ValueError("`shares` decide shapes, so they can't be traced. Pass Python floats.")
        parsed = tuple((n, float(real_number(f"shares[{n!r}]", shares[n]))) for n in self._names)
        if not any(share for _, share in parsed):
            raise ValueError("`shares` are all zero. Give at least one buffer a share.")
        return parsed

    def _summary(self) -> tuple[str, list[Row]]:
        shares, rows = dict(self.shares or ()), []
        for name, buffer in buffers_of(self).items():
            rows += nested(f"{name} (share {shares[name]:g})" if shares else str(name), buffer)
        return f"Mixture: {'fixed shares' if shares else 'one pool'}", rows

    def sample(
        self,
        states: States,
        key: Array,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        last: Scalar | None = None,
        env: None = None,
        n_step: ArrayLike | None = None,
    ) -> Batch:
        """Samples one batch from all the buffers. `last` applies to the envs of each.

        `beta` defaults to that of the samplers. If all are `Uniform` it defaults to 0, for weights
        of 1, since fixed shares are usually meant to bias the batch. `env` is refused, since each
        buffer has its own envs. An `n_step` for each row reads a whole batch from each buffer.
        """
        members = members_of(self, states)
        request = checks.request(batch_size, replace, beta, view, last, env, n_step)
        check_no_env(request)
        check_request(members, request)
        for member in members:
            checks.sampler_settings(member.engine, member.state)
            checks.rows_of(member.engine, request)
        return _recorded(members, mixing.sample(members, shares_of(self), checks.key(key), request))

    def get(
        self,
        states: States,
        index: Index,
        *,
        view: View | None = None,
        n_step: ArrayLike | None = None,
    ) -> Batch:
        """Reads items. Their `probability` uses the exact `shares`, which `sample` may round."""
        members, index = members_of(self, states), inputs.index(index, of_mixture=True)
        lengths = None if n_step is None else checks.per_row("n_step", n_step, len(index.t))
        for member in members:
            checks.sampler_settings(member.engine, member.state)
            checks.other_view(member.engine, member.state, view, to_sample=False)
            checks.n_step(view or member.engine.view, lengths)
        return _recorded(members, mixing.get(members, shares_of(self), index, view, lengths))

    def update_priorities(
        self, states: States, index: Index, priority: ArrayLike, *, mask: ArrayLike | None = None
    ) -> dict[str, State]:
        """Sets the priority of each row in the buffer that it came from."""
        members, index = members_of(self, states), inputs.index(index, of_mixture=True)
        update, changed = inputs.update(index, priority, mask), dict(states)
        for source, (name, engine, state) in enumerate(members):
            if state.has_priorities:
                checks.sampler_settings(engine, state)
                checks.warn_if_copied(state, "update_priorities")
                rows = mixing.index_of(index, source)
                changed[name] = writing.update_priorities(engine, state, rows, *update)
        return changed

    def write_back(
        self,
        states: States,
        index: Index,
        values: Mapping[str, PyTree],
        *,
        mask: ArrayLike | None = None,
    ) -> dict[str, State]:
        """Overwrites fields of each row's steps, in the buffer that it came from."""
        members, index = members_of(self, states), inputs.index(index, of_mixture=True)
        changed = {}
        for source, (name, engine, state) in enumerate(members):
            rows = mixing.index_of(index, source)
            checked = checks.written_back(engine, state, rows, values, mask)
            checks.warn_if_copied(state, "write_back")
            changed[name] = writing.write_back(engine, state, rows, *checked)
        return changed

    def episode_span(self, states: States, index: Index) -> tuple[Array, Array, Array]:
        """Finds the stored part of the episode that each step is in, in its own buffer."""
        members, index = members_of(self, states), inputs.index(index, of_mixture=True)
        return _recorded(members, mixing.episode_span(members, index))

    def num_items(self, states: States) -> Array:
        """Counts the drawable items in all the buffers, as an int32 scalar."""
        members = members_of(self, states)
        return count(jnp.stack([summaries.num_items(m.engine, m.state) for m in members]))

    def can_sample(self, states: States, min_items: Scalar = 1) -> Array:
        """Tests whether the buffers have `min_items` drawable items between them.

        With `shares`, only those that have a share count, and each must be able to fill its rows.
        """
        shares = dict(self.shares or ())
        members = [member for member in members_of(self, states) if shares.get(member.name, 1)]
        least = checks.min_items(min_items, sum(member.engine.most_items() for member in members))
        # A pool draws from whichever devices have items.
        number = functools.partial(summaries.num_to_sample, on_every_device=bool(shares))
        counts = jnp.stack([number(member.engine, member.state) for member in members])
        return (count(counts) >= least) & (counts > 0).all() if shares else count(counts) >= least


def shares_of(replay: Replay) -> mixing.Shares:
    return tuple(dict(getattr(replay, "shares", None) or ()).values()) or None


def check_no_env(request: Request) -> None:
    if request.pool.env is not None:
        raise ValueError(
            "`env` names the envs of one buffer, so a `Mixture` can't take it. Sample each buffer "
            "on its own, with a `Stateful` by passing `source`."
        )


def check_request(members: list[mixing.Member], request: Request) -> None:
    """Checks that these buffers can fill one batch as `request` asks."""
    for member in members:
        checks.other_view(member.engine, member.state, request.pool.view, to_sample=True)
    betas = mixing.betas_of(members, request.pool) if request.beta is None else []
    known = {
        np.asarray(x, np.float32).tobytes() for x in betas if not isinstance(x, jax.core.Tracer)
    }
    if len(known) > 1:
        raise ValueError(
            f"One batch has one `beta`, but the buffers have {betas}. Give them the same, or pass "
            "`beta=` to `sample`."
        )


def _recorded(members: list[mixing.Member], read: T) -> T:
    """The reads that the buffers' own operations record are lost with the mixture's `jit`."""
    for member in members:
        record_read(member.engine, member.state, read)
    return read


# What `Stateful` and checkpoints work on. They treat one buffer as a mixture with one key, ALONE.
Replay = Buffer | Sharded | Mixture
ALONE = ""


def buffers_of(replay: Replay) -> dict[str, Buffer | Sharded]:
    """Returns the buffers by key, in the order that `Index.source` counts them."""
    if not isinstance(replay, Replay):
        raise ValueError(
            f"`buffer` must be a `Buffer`, a `Sharded` or a `Mixture`, got {replay!r:.80}."
        )
    if isinstance(replay, Mixture):
        return {name: replay.buffers[name] for name in replay._names}
    return {ALONE: replay}


def members_of(
    replay: Replay, state: State | States, *, may_be_stacked: bool = False
) -> list[mixing.Member]:
    """Pairs each buffer's engine with its state, after checking that they belong together."""
    buffers = buffers_of(replay)
    states: PyTree = state if isinstance(replay, Mixture) else {ALONE: state}
    if not isinstance(states, Mapping) or set(states) != set(buffers):
        found = tuple(states) if isinstance(states, Mapping) else type(states).__name__
        raise ValueError(f"`states` must be a dict with the keys {tuple(buffers)}, got {found}.")
    members = [mixing.Member(name, engine_of(x), states[name]) for name, x in buffers.items()]
    for _, engine, each in members:
        checks.state(engine, each, may_be_stacked=may_be_stacked)
    return members


def as_passed(replay: Replay, states: dict[str, State]) -> PyTree:
    """Returns what the methods of `replay` take: a dict of states, or the only one."""
    return states if isinstance(replay, Mixture) else states[ALONE]


def placed_together(members: list[mixing.Member]) -> dict[str, State]:
    """Returns the states on their devices. Beside a sharded one, the others join its mesh."""
    states = {member.name: member.engine.placed(member.state) for member in members}
    if mesh := next((member.engine.mesh for member in members if member.engine.mesh), None):
        plain = {m.name: states[m.name] for m in members if m.engine.mesh is None}
        states |= jax.device_put(plain, jax.NamedSharding(mesh, jax.P()))
    return states


def named_buffers(replay: Replay) -> dict[str, Buffer | Sharded]:
    """Like `buffers_of`, where the keys must serve as `source` arguments and as names in files."""
    buffers = buffers_of(replay)
    if isinstance(replay, Mixture) and not all(isinstance(key, str) and key for key in buffers):
        raise ValueError(f"The mixture's keys must be non-empty strings here, got {list(buffers)}.")
    return buffers
