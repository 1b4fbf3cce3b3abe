"""Small things that several test files need."""

import collections
import dataclasses

import jax
import jax.experimental
import numpy as np
import pytest

import jaxreplay

KEY = jax.random.key(0)

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
HAS_MESHES = jax.__version_info__ >= (0, 8, 2)
needs_meshes = pytest.mark.skipif(not HAS_MESHES, reason="needs a newer JAX")


def step(obs=0.0, next_obs=None, reward=0.0, end="", **extra):
    """One scalar step. `end` holds "T" for terminated and "X" for truncated."""
    return {
        "obs": np.float32(obs),
        "next_obs": np.float32(obs + 1 if next_obs is None else next_obs),
        "reward": np.float32(reward),
        "terminated": np.bool_("T" in end),
        "truncated": np.bool_("X" in end),
        **extra,
    }


def stack(steps):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def episodes(*paths, end="T"):
    """Steps whose `obs` are the numbers in `paths`, each path ending an episode."""
    return [step(x, end=end * (i == len(path) - 1)) for path in paths for i, x in enumerate(path)]


def filled(buffer, steps, **options):
    """The state after one `extend` with a list of steps, for a buffer without an env axis."""
    return buffer.extend(buffer.init(steps[0]), stack(steps), **options)


def rows(tree, which):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[which], tree)


def devices_of(tree):
    return set().union(*(leaf.devices() for leaf in jax.tree.leaves(tree)))


def everything(buffer, state):
    """Every item that can be drawn, in the order of `env` and `t`, as a batch of NumPy arrays."""
    batch = buffer.sample(state, KEY, buffer.capacity + 1, replace=False)
    batch = rows(batch, np.asarray(batch.valid))
    return rows(batch, np.lexsort((batch.index.t, batch.index.env)))


def index(t, env=0):
    return jaxreplay.Index(env=env, t=np.asarray(t))


def fast_forward(state, steps, episodes=0):
    """An empty state as it would be after so many steps, which would take too long to add."""

    def wrapped(number, like):
        return like + np.int64(number).astype(np.int32)

    if state.words is not None and state.words.ndim > 1:  # Sharded.
        return jax.vmap(lambda part: fast_forward(part, steps, episodes))(state)
    state = state.unpacked()
    ring = state.ring
    ring = dataclasses.replace(
        ring,
        end=wrapped(steps, ring.end),
        end_wraps=wrapped(steps >> 32, ring.end),
        cursor=wrapped(steps % ring.length, ring.end),
        episode=wrapped(episodes, ring.end),
    )
    held = [
        dataclasses.replace(part, end=wrapped(steps, part.end)) if hasattr(part, "end") else part
        for part in state.arrays.held
    ]
    return dataclasses.replace(
        state, ring=ring, arrays=dataclasses.replace(state.arrays, held=held)
    ).packed()


def assert_distributed(drawn, masses):
    """Nothing else was drawn, and a chi-square test accepts draws in proportion to `masses`."""
    counts = collections.Counter(drawn)
    masses = {outcome: mass for outcome, mass in masses.items() if mass > 0}
    assert set(counts) <= set(masses)
    expected = np.array(list(masses.values())) / sum(masses.values()) * counts.total()
    statistic = (([counts[outcome] for outcome in masses] - expected) ** 2 / expected).sum()
    assert jax.scipy.stats.chi2.sf(statistic, len(masses) - 1) > 1e-3


def assert_same(found, expected):
    """The same pytree, dtypes and bits."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), f"{a} is not {b}"
