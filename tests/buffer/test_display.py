"""Summaries are readable, and never show an array's contents."""

import jax
import numpy as np
import pytest
from helpers import KEY

from jaxreplay import Buffer, Cast, Mixture, Prioritized, Stateful, Transitions

EXAMPLE = {"obs": {"<b>": np.zeros(250, np.float32)}, "action": 0}
BUFFER = Buffer(1000, num_envs=2, sampler=Prioritized())


@pytest.fixture(autouse=True)
def _without_the_kernel(monkeypatch, use_layout):
    """`tests/kernel` has the other paths that a state may show."""
    use_layout("cpu")
    monkeypatch.setenv("JAXREPLAY_NATIVE", "0")


def half_full():
    steps = {"obs": {"<b>": np.full((250, 2, 250), 123.25)}, "action": np.zeros((250, 2), int)}
    return BUFFER.extend(BUFFER.init(EXAMPLE), steps, priority=np.full((250, 2), np.nan))


def test_a_buffer():
    buffer = Buffer(1e6, num_envs=8, view=Transitions(3), codecs={"obs": Cast(np.uint8)})
    assert repr(buffer).splitlines() == [
        "Buffer: 1,000,000 steps in 8 rings of 125,000",
        "  view         Transitions(n_step=3, discount=0.99, last_fields=(), next_fields=(), "
        "history=None, fill='zeros')",
        "  sampler      Uniform()",
        "  codecs[obs]  Cast(dtype=dtype('uint8'))",
    ]


@pytest.mark.slow
def test_a_state_shows_its_fill_its_memory_and_what_went_wrong():
    assert repr(half_full()).splitlines() == [
        "State: 500 of 1,000 steps (50%), 1.01 MB",
        "  action                 int32[]",
        "  obs.<b>                float32[250]",
        "  runs on                JAX (JAXREPLAY_NATIVE=0)",
        "  ! rejected_priorities  500",
    ]


def test_a_batch():
    batch = BUFFER.sample(half_full(), KEY, 32)
    assert repr(batch).splitlines()[:3] == [
        "Batch: 32 of 32 rows valid",
        "  data.action   int32[32]",
        "  data.obs.<b>  float32[32, 250]",
    ]
    assert "obs.&lt;b&gt;" in batch._repr_html_()
    assert "123" not in repr(batch) + batch._repr_html_()


def test_traced_abstract_and_donated_values_can_be_shown():
    state, shown = half_full(), []
    jax.jit(lambda state: shown.extend([repr(state), repr(BUFFER.sample(state, KEY, 2))]))(state)
    shown += [repr(jax.eval_shape(BUFFER.init, EXAMPLE)), repr(jax.tree.map(lambda _: 0, state))]
    jax.jit(BUFFER.truncate, donate_argnums=0)(state)
    assert [text.splitlines()[0] for text in [*shown, repr(state)]] == [
        "State of 1000 steps, 1.01 MB",
        "Batch",
        "State of 1000 steps, 1.01 MB",
        "State of 1000 steps",
        "State of 1000 steps, 1.01 MB, donated and no longer usable",
    ]


def test_a_stateful_shows_its_buffer_and_its_state():
    assert repr(Stateful(BUFFER, half_full())).splitlines() == [
        "Stateful Buffer: 1,000 steps in 2 rings of 500",
        "  view                     Steps()",
        f"  sampler                  {Prioritized()}",
        "  state                    State: 500 of 1,000 steps (50%), 1.01 MB",
        "    action                 int32[]",
        "    obs.<b>                float32[250]",
        "    runs on                JAX (JAXREPLAY_NATIVE=0)",
        "    ! rejected_priorities  500",
    ]


def test_each_buffer_of_a_mixture_has_its_own_lines():
    mixture = Mixture(
        {"online": Buffer(8, num_envs=2), "demos": Buffer(4)}, {"online": 3, "demos": 1}
    )
    states = {name: buffer.init({"x": 0}) for name, buffer in mixture.buffers.items()}
    lines = [" ".join(line.split()) for line in repr(Stateful(mixture, states)).splitlines()]
    path = "runs on JAX (JAXREPLAY_NATIVE=0)"
    assert [line.partition(",")[0] for line in lines] == [
        "Stateful Mixture: fixed shares",
        *("online (share 3) Buffer: 8 steps in 2 rings of 4", "view Steps()", "sampler Uniform()"),
        *("demos (share 1) Buffer: 4 steps", "view Steps()", "sampler Uniform()"),
        *("state['demos'] State: 0 of 4 steps (0%)", "x int32[]", path),
        *("state['online'] State: 0 of 8 steps (0%)", "x int32[]", path),
    ]
