"""Every view, sampler and codec, in combination, against the list model."""

import jax
import pytest
from contract import CALLS, CODECS, ORIGINS, QUICK, SAMPLERS, STYLES, VIEWS, Case, Harness
from hypothesis import given

# Every view meets a uniform and a prioritized sampler, plain and shared storage, and a full queue.
CASES = [
    Case("steps", "uniform", "plain", num_envs=None, length=1),
    Case("steps", "max", "frames", overwrite=False),
    Case("1-step", "uniform", "shared", overwrite=False),
    Case("1-step", "fixed", "cast", num_envs=1, length=4),
    Case("3-step", "uniform", "frames", num_envs=3, overwrite=False),
    Case("3-step", "max", "plain", num_envs=3),
    Case("3-step", "return", "chain", num_envs=None, length=3),
    Case("sarsa", "uniform", "plain", overwrite=False),
    Case("sarsa", "max", "shared"),
    Case("cross", "uniform", "cast", overwrite=False),
    Case("cross", "return", "frames"),
    Case("cross-stride", "uniform", "chain", length=10),
    Case("cross-stride", "max", "cast", overwrite=False),
    Case("cross-gaps", "uniform", "plain", overwrite=False),
    Case("cross-gaps", "fixed", "shared"),
    Case("pad", "uniform", "chain", overwrite=False),
    Case("pad", "fixed", "plain"),
    Case("pad-stride", "uniform", "plain", overwrite=False),
    Case("pad-stride", "max", "frames"),
    Case("drop", "uniform", "shared"),
    Case("drop", "return", "plain", overwrite=False),
    Case("drop-stride", "uniform", "cast", length=3),
    Case("drop-stride", "max", "chain", overwrite=False),
    Case("episodes", "uniform", "frames"),
    Case("episodes", "max", "plain", length=4),
    Case("episodes", "return", "shared", overwrite=False),
    Case("future", "uniform", "plain", overwrite=False),
    Case("future", "max", "shared"),
    Case("final", "uniform", "frames"),
    Case("final", "fixed", "cast", overwrite=False),
    Case("3-step", "max", "frames", style="brax"),
    Case("1-step", "uniform", "plain", None, 2, overwrite=False, style="brax"),
    Case("future", "fixed", "plain", style="brax"),
    Case("episodes", "uniform", "cast", style="brax"),
    Case("3-step", "return", "shared", style="agents"),
    Case("future", "uniform", "plain", overwrite=False, style="agents"),
    Case("pad", "uniform", "plain", style="agents"),
    Case("sarsa", "return", "chain", overwrite=False, style="board"),
    Case("final", "uniform", "cast", style="board"),
    Case("pad", "uniform", "compressed", overwrite=False),
    Case("3-step", "max", "squeezed"),
    Case("cross-history", "uniform", "plain", overwrite=False),
    Case("cross-history", "max", "frames"),
    Case("pad-history", "uniform", "shared", overwrite=False),
    Case("pad-history", "return", "plain"),
    Case("drop-history", "uniform", "plain", length=4),
    Case("drop-history", "fixed", "chain", overwrite=False),
    Case("reached", "uniform", "plain", overwrite=False, style="agents"),
    Case("reached", "max", "frames", style="board"),
    Case("stacks", "uniform", "plain", overwrite=False, style="brax"),
    Case("stacks", "max", "squeezed"),
    Case("stacks", "recent", "shared", num_envs=3),
    Case("edge-stacks", "uniform", "shared", overwrite=False, style="agents"),
    Case("edge-stacks", "return", "plain", style="board"),
    Case("steps", "recent", "plain", num_envs=None, length=1),
    Case("cross-gaps", "recent", "plain", length=18),
    Case("episodes", "recent", "frames", overwrite=False),
    Case("future", "recent", "cast", style="brax"),
]
HEADLINE = CASES[5]
LAYOUTS = ["gpu", "tpu", "cpu"]
# `.ci/run` has time for each view, sampler, codec and style once. `.ci/full` runs the rest.
IN_CI = {
    "gpu": [
        "steps-max-frames-2x7-queue",
        "3-step-max-frames-2x7-brax",
        "cross-return-frames-2x7",
        "cross-stride-max-cast-2x7-queue",
        "pad-uniform-compressed-2x7-queue",
        "episodes-max-plain-2x4",
        "future-fixed-plain-2x7-brax",
        "stacks-recent-shared-3x7",
    ],
    "tpu": [
        "3-step-max-squeezed-2x7",
        "sarsa-return-chain-2x7-queue-board",
        "pad-stride-max-frames-2x7",
        "drop-stride-uniform-cast-2x3",
        "drop-history-fixed-chain-2x7-queue",
        "episodes-return-shared-2x7-queue",
        "final-uniform-frames-2x7",
        "cross-gaps-recent-plain-2x18",
    ],
    "cpu": [
        "1-step-uniform-plain-Nonex2-queue-brax",
        "cross-gaps-fixed-shared-2x7",
        "cross-history-max-frames-2x7",
        "pad-history-return-plain-2x7",
        "drop-uniform-shared-2x7",
        "episodes-recent-frames-2x7-queue",
        "edge-stacks-return-plain-2x7-board",
        "reached-uniform-plain-2x7-queue-agents",
    ],
}


def scripted(*names):
    often = {"kept": 0.8, "ends": 0.2, "breaks": 0.1, "options": True}
    return [often | {"name": name, "seed": seed} for seed, name in enumerate(names)]


def test_no_option_is_left_out():
    for view in VIEWS:
        cases = [case for case in CASES if case.view == view]
        assert {case.sampler == "uniform" for case in cases} == {True, False}
        assert {case.overwrite for case in cases} == {True, False}
        assert {CODECS[case.codecs][1] is None for case in cases} == {True, False}
    assert {case.sampler for case in CASES} == set(SAMPLERS)
    assert {case.codecs for case in CASES} == set(CODECS)
    for kind in ("Transitions", "Hindsight"):
        assert {case.style for case in CASES if VIEWS[case.view]["kind"] == kind} == set(STYLES)


def test_ci_gives_each_layout_every_kind_of_view_and_sampler_and_a_queue():
    kinds = {view["kind"] for view in VIEWS.values()}
    for layout in LAYOUTS:
        cases = [case for case in CASES if str(case) in IN_CI[layout]]
        assert len(cases) == len(IN_CI[layout])
        assert {VIEWS[case.view]["kind"] for case in cases} >= kinds - {"Steps"}
        assert {case.sampler for case in cases} == set(SAMPLERS)
        assert {case.overwrite for case in cases} == {True, False}
        assert {CODECS[case.codecs][1] is None for case in cases} == {True, False}


def test_ci_has_every_view_codec_and_style():
    cases = [case for case in CASES if any(str(case) in names for names in IN_CI.values())]
    assert {case.view for case in cases} == set(VIEWS)
    assert {case.codecs for case in cases} == set(CODECS)
    assert {case.style for case in cases} == set(STYLES)


def in_layout(case, layout):
    if (case, layout) == (HEADLINE, "cpu"):  # The one case among the quick tests.
        return pytest.param(case, layout, marks=pytest.mark.jax_version)
    marks = [pytest.mark.slow, pytest.mark.ci] if str(case) in IN_CI[layout] else [pytest.mark.slow]
    return pytest.param(case, layout, marks=marks)


@pytest.mark.parametrize(
    ("case", "layout"),
    [in_layout(case, layout) for case in CASES for layout in LAYOUTS],
    indirect=["layout"],
    ids=str,
)
@QUICK
@given(calls=CALLS, origin=ORIGINS)
def test_buffer_agrees_with_the_list_model(case, layout, calls, origin):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        harness = Harness(case, origin)
        assert harness.state.ring.platform.name == layout
        harness.run(calls)
        harness.check_epoch(jax.random.key(1))
        harness.check_episode_spans()
        harness.check_newest(jax.random.key(2), calls[0]["seed"] % 5)
        harness.check_envs(jax.random.key(3), calls[0]["seed"])
        harness.check_n_step(jax.random.key(4), calls[0]["seed"])


# Every rule for starts that the native kernel has, and every style of step.
KERNEL_CASES = [
    Case("3-step", "max", num_envs=3, style="brax"),
    Case("sarsa", "uniform", style="agents"),
    Case("cross-history", "max"),
    Case("1-step", "uniform", num_envs=None, length=2, style="board"),
    Case("steps", "max", num_envs=1, length=1),
    Case("cross-gaps", "uniform"),
    Case("stacks", "max"),
    Case("edge-stacks", "max", style="brax"),
    HEADLINE,
]


def on_both_paths(case):
    yield pytest.param(case, "jax", marks=pytest.mark.slow)
    yield pytest.param(
        case, "kernel", marks=[pytest.mark.slow, *[pytest.mark.ci] * (case in KERNEL_CASES[:3])]
    )


@pytest.mark.parametrize(
    ("case", "path"), [x for case in KERNEL_CASES for x in on_both_paths(case)], ids=str
)
@QUICK
@given(calls=CALLS, origin=ORIGINS)
def test_both_paths_agree_with_the_list_model(case, path, on_path, calls, origin):
    with on_path(path, "Extend", "Sample", *["Update"] * (case.sampler != "uniform")):
        Harness(case, origin).run(calls + scripted("add", "update"))


@pytest.mark.usefixtures("layout")
@pytest.mark.slow
@pytest.mark.parametrize(("stride", "length"), [(1, 90), (1, 38), (16, 90)])
def test_long_windows_with_return_priorities(stride, length, monkeypatch):
    view = {"kind": "Sequences", "length": 38, "stride": stride, "boundary": "pad"}
    initial = {"n_step": 37, "discount": 0.9, "scale": 2.0, "exponent": 1.5}
    monkeypatch.setitem(VIEWS, "long", view)
    monkeypatch.setitem(SAMPLERS, "long", {"alpha": 0.5, "initial": initial})
    harness = Harness(Case("long", "long", length=length))
    for i, call in enumerate(scripted(*(["add"] * 24 + ["extend"]) * 6)):
        harness.call(call | {"ends": 0.02, "options": False})
        if i % 12 == 0:
            harness.check(i)


@pytest.mark.usefixtures("layout")
@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("3-step", "max", "plain", 3),
        Case("episodes", "uniform", "frames"),
        Case("steps", "uniform", style="brax"),
    ],
    ids=str,
)
@QUICK
@given(calls=CALLS, origin=ORIGINS)
def test_any_view_can_be_read_at_any_stored_step(case, calls, origin):
    harness = Harness(case, origin)
    longer_than_the_ring = {"kind": "Transitions", "n_step": 50, "discount": 0.9}
    for call in calls:
        harness.call(call)
    for view in [*VIEWS.values(), longer_than_the_ring]:
        harness.check_get_through(view)
