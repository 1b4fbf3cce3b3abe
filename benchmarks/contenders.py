"""The same work, done with jaxreplay, with Flashbax, and as a bare copy and gather."""

import functools

import jax
import jax.numpy as jnp
from timing import Contender
from workloads import ALPHA, BETA, DISCOUNT, STACK, buffer_for, cycle_of, td_error

import jaxreplay


def _with_seeds(build):
    """If a workload has `seeds`, runs its cycle under `vmap`, with a state and a key for each."""

    @functools.wraps(build)
    def stacked(work, *args, **options):
        one = build(work, *args, **options)
        if not work.seeds:
            return one
        states = jax.tree.map(lambda x: jnp.stack([x] * work.seeds), one.state)
        cycle = jax.vmap(one.cycle, (0, None, 0))
        return Contender(
            states, lambda *args: cycle(*args[:2], jax.random.split(args[2], work.seeds))
        )

    return stacked


@_with_seeds
def ours(work, wrap=lambda buffer: buffer):
    buffer = wrap(buffer_for(work))
    empty = buffer.init(work.as_added(work.example()))
    state = work.filled(empty, lambda state, steps: buffer.extend(state, work.as_added(steps)))
    return Contender(state, cycle_of(work, buffer))


def sharded(work):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    return ours(work, lambda buffer: jaxreplay.Sharded(buffer, mesh, "data"))


def _n_step(window, n_step):
    """Transitions from Flashbax's `[B, n]` windows, with the same values as jaxreplay's."""
    data = jax.tree.map(lambda x: x[:, 0], window)
    if n_step == 1:
        return data, DISCOUNT * ~data["terminated"]
    ends = window["terminated"] | window["truncated"]
    inside = jnp.cumsum(ends, axis=1) - ends == 0
    length = inside.sum(1)
    data["reward"] = (window["reward"] * inside * DISCOUNT ** jnp.arange(n_step)).sum(1)
    for name in ("next_obs", "terminated", "truncated"):
        data[name] = window[name][jnp.arange(len(length)), length - 1]
    return data, DISCOUNT**length * ~data["terminated"]


@_with_seeds
def flashbax_peer(work, avoid_copy=True):
    """With `avoid_copy`, new priorities depend on the sampled ones, so the tree isn't copied."""
    import flashbax  # Here, so that jaxreplay can be timed without it.

    # Flashbax's users hold each stack once, and read `next_obs` from the following step.
    omitted = "next_obs" if work.pixels or not work.has_next_obs else None
    window = work.length or work.n_step + bool(omitted)
    sizes = {
        "add_batch_size": work.num_envs,
        "sample_batch_size": max(work.batch_size, 1),
        "sample_sequence_length": window,
        "period": 1,
        "min_length_time_axis": window,
        "max_length_time_axis": work.ring_length,
    }
    if work.prioritized:
        buffer = flashbax.make_prioritised_trajectory_buffer(
            **sizes, priority_exponent=ALPHA, device=jax.default_backend()
        )
    else:
        buffer = flashbax.make_trajectory_buffer(**sizes)

    def extend(state, steps):
        return buffer.add(state, {k: x.swapaxes(0, 1) for k, x in steps.items() if k != omitted})

    def cycle(state, steps, key):
        state = extend(state, steps) if work.rows else state
        if not work.batch_size:
            return state, None
        sample = buffer.sample(state, key)
        data, discount = sample.experience, DISCOUNT
        if omitted:
            data = jax.tree.map(lambda x: x[:, :-1], data) | {omitted: data["obs"][:, 1:]}
        if not work.length:
            data, discount = _n_step(data, work.n_step)
        if not work.prioritized:
            return state, (data, discount)
        weight = sample.probabilities**-BETA
        priority = jnp.abs(td_error(data, discount)) + 1e-6
        if avoid_copy:
            priority += 1e-30 * sample.probabilities
        state = buffer.set_priorities(state, sample.indices, priority)
        return state, (data, discount, weight / weight.max())

    # Under `jit`, so that no two leaves are one array, which could not be donated.
    state = jax.jit(buffer.init)({name: x for name, x in work.example().items() if name != omitted})
    return Contender(work.filled(state, extend), cycle)


def _as_bits(values):
    """XLA widens a whole array of small floats to write into it."""
    is_small = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4
    return values.view(f"uint{8 * values.dtype.itemsize}") if is_small else values


@_with_seeds
def baseline(work):
    """Only the bytes: each field copied to one place in its ring, and gathered at random places."""
    example = jax.tree.map(_as_bits, work.example())
    if work.pixels:
        example = {"frame": example["obs"][0]}
    per_item = 2 * STACK if work.pixels else work.length or 1
    rows = work.ring_length - work.ring_length % max(work.rows, 1)

    def cycle(state, steps, key):
        rings, cursor = state
        if work.rows:
            steps = {"frame": steps["obs"][:, :, -1]} if work.pixels else steps
            flat = jax.tree.map(lambda x: _as_bits(x).reshape(-1, *x.shape[2:]), steps)
            rings = jax.tree.map(
                lambda ring, x: jax.lax.dynamic_update_slice_in_dim(ring, x, cursor, 0), rings, flat
            )
            cursor = (cursor + work.rows * work.num_envs) % (rows * work.num_envs)
        if not work.batch_size:
            return (rings, cursor), None
        # The key is random already, so scattering it over the batch is enough.
        bits = jax.random.key_data(key)[0] * (2 * jnp.arange(work.batch_size, dtype=jnp.uint32) + 1)
        start = (bits % (rows * work.num_envs - per_item)).astype(jnp.int32)
        place = start[:, None] + jnp.arange(per_item)
        if work.pixels:  # `next_obs` shares three frames with `obs`.
            place = place - (STACK - 1) * (jnp.arange(per_item) // STACK)
        batch = jax.tree.map(lambda ring: ring.at[place].get(mode="promise_in_bounds"), rings)
        return (rings, cursor), batch

    size = rows * work.num_envs
    rings = jax.tree.map(lambda x: jnp.ones((size, *x.shape), x.dtype), example)
    return Contender((rings, jnp.int32(0)), cycle)
