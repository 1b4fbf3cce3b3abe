"""The helper that orders a write after a read, and what it needs from JAX's private names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer
from jaxreplay._src.base import jax_internals
from jaxreplay._src.compute.ordering import after


def test_no_read_changes_the_value():
    numbers = np.random.default_rng(0).integers(-(2**31), 2**31, 1000, np.int32)
    floats = np.resize(np.float32([np.nan, np.inf, -0.0, -1, 1e-45]), 1000)
    reads = numbers, floats, numbers > 0, jax.random.split(jax.random.key(0), 1000)
    for value in (np.array([True, False]), np.int32([0, -1, 7])):
        found = jax.vmap(after, (0, None))(reads, value)
        np.testing.assert_array_equal(found, [value] * 1000, strict=True)


@pytest.mark.usefixtures("optimizing_compiler")
def test_the_compiler_does_not_see_through_it():
    ordered = jax.jit(lambda x: after(jnp.sin(x), jnp.ones(4, bool)))
    assert "sine(" in ordered.lower(1.0).compile().as_text()


def test_it_says_so_if_jax_renames_what_it_relies_on(monkeypatch):
    buffer = Buffer(4)
    state = buffer.add(buffer.init(0), 7)
    monkeypatch.setattr(jax_internals, "_TRACE_ATTRIBUTE", "_renamed")
    with pytest.warns(UserWarning, match="may copy the whole buffer"):
        batch = jax.jit(lambda state: buffer.sample(state, jax.random.key(0), 1))(state)
    assert batch.data.tolist() == [7]
