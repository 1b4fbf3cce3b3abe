"""The pictures, read back from their artists and compared with values worked out by hand."""

import subprocess
import sys

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import jaxreplay
from jaxreplay import plot

matplotlib.use("agg")

EXAMPLE = {"reward": 0.0, "next_obs": 0.0, "terminated": False, "truncated": False}
BUFFER = jaxreplay.Buffer(
    12, num_envs=2, view=jaxreplay.Transitions(2), sampler=jaxreplay.Prioritized(1.0, eps=0.0)
)
# Env 0 takes in t = 0 to 7, in episodes 0-2, 3-4 and 5 on. Env 1 takes in 0-1 and 2 on, to 3.
T = np.arange(8)[:, None].repeat(2, 1)
STEPS = {"reward": T + 1.0, "next_obs": T, "terminated": T == [2, 1], "truncated": T == [4, -1]}
OPTIONS = {"mask": np.less(T, [8, 4]), "priority": np.where(T == [6, -1], 9.0, 1.0)}


@pytest.fixture(scope="module")
def state():
    return BUFFER.extend(BUFFER.init(EXAMPLE), STEPS, **OPTIONS)


@pytest.fixture
def ax():
    return Figure().add_subplot()


def labelled(ax, label):
    (artist,) = (child for child in ax.get_children() if child.get_label() == label)
    return artist


def slot_kinds(ax):
    """Each ring as text: `D` for a drawable start, `s` for another step, `.` for an empty slot."""
    return [
        "".join("D" if blue > red else "." if red > 240 else "s" for red, _, blue in row)
        for row in ax.images[0].get_array()
    ]


def ends(ax, label):
    """The row and slot of each step that a bar follows."""
    return [
        (round(bar[:, 1].mean()), bar[0, 0] - 0.5) for bar in labelled(ax, label).get_segments()
    ]


def bars(ax, label):
    """The heights and the middles of a histogram's bins that hold anything."""
    heights, edges, _ = labelled(ax, label).get_data()
    return heights[heights > 0], (edges[1:] + edges[:-1])[heights > 0] / 2


def test_rings(state, ax):
    assert plot.rings(BUFFER, state, ax=ax) is ax
    assert slot_kinds(ax) == ["DsDDDD", "DDDs.."]
    assert "".join(text.get_text() for text in ax.texts) == "672345" + "0123"
    assert ends(ax, "terminated") == [(0, 2), (1, 1)]
    assert ends(ax, "truncated") == [(0, 4)]
    assert labelled(ax, "cursor").get_xdata().tolist() == [1.5, 3.5]
    assert ax.get_title() == "10 of 12 slots filled, 8 items drawable"
    assert ax.images[0].get_array().sum(-1).argmin() == 0  # The item of priority 9 is darkest.


def test_rings_of_chosen_envs(state, ax):
    plot.rings(BUFFER, state, envs=[1], ax=ax).figure.draw_without_rendering()
    assert slot_kinds(ax) == ["DDDs.."]
    assert "".join(label.get_text() for label in ax.get_yticklabels()) == "1"


def test_long_rings_keep_every_start_and_leave_out_crowded_ends(ax):
    fields = jaxreplay.Fields(truncated=None)
    buffer = jaxreplay.Buffer(3000, view=jaxreplay.Sequences(2, stride=30), fields=fields)
    state = buffer.extend(buffer.init({"terminated": True}), {"terminated": np.ones(1500, bool)})
    assert slot_kinds(plot.rings(buffer, state, ax=ax)) == ["Dss" * 50 + "." * 150]
    assert any("too many episode ends" in text.get_text() for text in ax.get_legend().texts)


@pytest.mark.parametrize("period", [100, 20], ids=["thick", "thin"])
def test_episode_ends_stand_out_on_every_shade(period):
    t, ax = np.arange(600), Figure(dpi=300).add_subplot()
    buffer = jaxreplay.Buffer(600, sampler=BUFFER.sampler, fields=jaxreplay.Fields(truncated=None))
    steps, state = {"terminated": t % period == 10}, buffer.init({"terminated": True})
    plot.rings(buffer, buffer.extend(state, steps, priority=1.01**t), ax=ax)
    (canvas := FigureCanvasAgg(ax.figure)).draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3] / 255
    luminance = pixels**2.2 @ [0.2126, 0.7152, 0.0722]

    reach = round(labelled(ax, "terminated").get_linewidth()[0] * 300 / 72)
    for row, slot in ends(ax, "terminated"):
        x, y = ax.transData.transform((slot + 0.5, row)).astype(int)
        contrast = (luminance[y, x - reach : x + reach] + 0.05) / (luminance[y, x] + 0.05)
        assert min(contrast[:reach].max(), contrast[reach:].max()) > 3  # WCAG, for graphics.


def test_priorities(state, ax):
    # Seven items have mass 1 and one has 9, so the mean is 2, and 16**2 / (7 + 81) is 2.9.
    assert plot.priorities(BUFFER, state, ax=ax) is ax
    assert ax.get_title() == "effective sample size 3 of 8 items (36%)"
    np.testing.assert_allclose(bars(ax, "items")[0], [7 / 8, 1 / 8])
    np.testing.assert_allclose(bars(ax, "draws")[0], [7 / 16, 9 / 16])
    np.testing.assert_allclose(bars(ax, "draws")[1], [0.5, 4.5], rtol=0.04)


def test_priorities_counts_items_that_are_never_drawn(state, ax):
    state = BUFFER.update_priorities(state, jaxreplay.Index(env=0, t=[6]), [0.0])
    plot.priorities(BUFFER, state, ax=ax)
    assert ax.get_title().startswith("effective sample size 7 of 8 items")
    assert ax.get_legend().get_title().get_text() == "not shown: 1 of mass 0"


def test_ages(state, ax):
    batch = BUFFER.get(state, jaxreplay.Index(env=[0, 1, 1], t=[2, 0, 3]))  # The last is invalid.
    assert plot.ages(BUFFER, state, batch=batch, ax=ax) is ax
    np.testing.assert_allclose(bars(ax, "items"), [np.divide([2, 2, 2, 1, 1], 8), range(1, 6)])
    np.testing.assert_allclose(bars(ax, "draws")[0], np.divide([10, 2, 2, 1, 1], 16))
    np.testing.assert_allclose(bars(ax, "batch"), [[0.5, 0.5], [3, 5]])
    assert ax.get_title() == "mean age: items 2.6, draws 1.8, batch 4.0"


def test_returns_are_those_of_whole_episodes(state, ax):
    assert plot.returns(BUFFER, state, ax=ax) is ax
    mean, dots = ax.lines
    assert dots.get_xydata().tolist() == [[1, 1 + 2], [4, 4 + 5]]
    assert mean.get_xydata().tolist() == [[2.5, 6]]
    assert ax.get_title() == "2 episodes, mean return 6"


def test_returns_of_several_rewards(ax):
    buffer = jaxreplay.Buffer(4, fields=jaxreplay.Fields(reward="r", truncated=None))
    state = buffer.init({"r": np.zeros(2), "terminated": False})
    state = buffer.extend(state, {"r": np.array([[1, 10], [2, 20]]), "terminated": [0, 1]})
    plot.returns(buffer, state, ax=ax)
    assert [labelled(ax, name).get_ydata()[0] for name in ("r[0]", "r[1]")] == [3, 30]


def test_a_sharded_buffer_is_shown_whole():
    buffer = jaxreplay.Sharded(BUFFER, jax.make_mesh((2,), ("data",)), "data")
    state = buffer.extend(buffer.init(EXAMPLE), STEPS, **OPTIONS)
    rings, priorities, returns = Figure().subplots(3)
    assert slot_kinds(plot.rings(buffer, state, ax=rings)) == ["DsDDDD", "DDDs.."]
    assert ends(rings, "terminated") == [(0, 2), (1, 1)]
    # Each device draws half of the rows: one from masses 1, 1, 1, 1 and 9, one from 1, 1 and 1.
    plot.priorities(buffer, state, ax=priorities)
    np.testing.assert_allclose(bars(priorities, "draws")[0], [4 / 26, 1 / 2, 9 / 26], rtol=1e-6)
    assert plot.returns(buffer, state, ax=returns).get_title() == "2 episodes, mean return 6"


def test_a_stateful_needs_no_state_and_a_figure_is_made(state):
    ax = plot.rings(jaxreplay.Stateful(BUFFER, state))
    assert slot_kinds(ax) == ["DsDDDD", "DDDs.."]
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_an_empty_buffer_is_no_error(ax):
    state = BUFFER.init(EXAMPLE)
    for chart in (plot.priorities, plot.ages, plot.returns):
        chart(BUFFER, state, ax=ax)
    assert [text.get_text() for text in ax.texts] == [*["nothing to draw"] * 2, "no whole episode"]
    assert slot_kinds(plot.rings(BUFFER, state, ax=ax)) == ["......"] * 2


def one_row(value, valid=True, **extras):
    """A batch whose only row starts at t = 5 of env 1."""
    index = jaxreplay.Index(np.array([1]), np.array([5]))
    extras = {name: np.array([flags], bool) for name, flags in extras.items()}
    data = {"obs": {"pixels": value[None]}}
    return jaxreplay.Batch(data, index, np.array([valid]), np.ones(1), np.ones(1), **extras)


def strip(batch, ax, **options):
    """The frames' pixels as `[y, x, 3]`, without the gaps between frames."""
    assert plot.filmstrip(batch, field=("obs", "pixels"), ax=ax, **options) is ax
    sheet = np.asarray(ax.images[0].get_array())
    return sheet[sheet[..., 3].any(1)][:, sheet[..., 3].any(0), :3]


FRAMES = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6)
COLOUR = np.stack([FRAMES, FRAMES + 1, FRAMES + 2], -1)


@pytest.mark.parametrize(
    ("value", "options", "frames"),
    [
        (FRAMES, {}, FRAMES[..., None]),
        (FRAMES.transpose(1, 2, 0), {}, FRAMES[..., None]),
        (FRAMES[:3].transpose(1, 2, 0), {"stack_axis": -1}, FRAMES[:3, ..., None]),
        (FRAMES[0], {}, FRAMES[:1, ..., None]),
        (COLOUR[0], {}, COLOUR[:1]),
        (COLOUR, {}, COLOUR),
        (np.array([[-1.0, 0.0], [4.0, np.nan]]), {}, np.array([[[[0], [51]], [[255], [0]]]])),
    ],
)
def test_filmstrip_of_one_step(ax, value, options, frames):
    shown = strip(one_row(value), ax, **options)
    assert shown.tolist() == (np.hstack(frames) * np.ones(3)).tolist()


def test_filmstrip_of_a_sequence_of_stacks(ax):
    stacks = np.stack([FRAMES[:2], FRAMES[2:], 0 * FRAMES[:2]])
    shown = strip(one_row(stacks, mask=[1, 1, 0], first=[1, 0, 0]), ax)[..., 0]
    assert shown.tolist() == np.block([[FRAMES[0], FRAMES[2]], [FRAMES[1], FRAMES[3]]]).tolist()
    assert [text.get_text() for text in ax.texts] == ["5, first", "6"]
    assert ax.get_title() == "obs.pixels of env 1, t = 5 to 6, then 1 padded"


def test_filmstrip_of_a_sequence_with_a_history(ax):
    buffer = jaxreplay.Buffer(8, view=jaxreplay.Sequences(3, before=2, boundary="pad"))
    steps = {"obs": FRAMES, "terminated": np.array([1, 0, 0, 1]), "truncated": np.zeros(4, int)}
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    plot.filmstrip(buffer.get(state, jaxreplay.Index(0, [2])), ax=ax)
    assert [text.get_text() for text in ax.texts] == ["1, first", "2", "3"]
    assert ax.get_title() == "obs of env 0, t = 1 to 3, after 1 padded, then 1 padded"


def test_a_long_filmstrip_wraps(ax):
    frames = np.arange(16, dtype=np.uint8).reshape(16, 1, 1)
    shown = strip(one_row(frames, mask=[1] * 16, first=[0] * 16), ax)
    assert shown[..., 0].tolist() == np.arange(16).reshape(2, 8).tolist()


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (one_row(FRAMES), {"field": "obs"}, "which has obs.pixels, got `obs`"),
        (one_row(FRAMES), {"row": 1}, "`row` must be below the batch's size, 1"),
        (one_row(FRAMES), {"stack_axis": 3}, "`stack_axis` must be an axis of `obs.pixels`"),
        (one_row(FRAMES, valid=False), {}, "Row 0 holds no item"),
        (one_row(np.zeros(4)), {}, r"`obs.pixels` must be a frame.*got shape \(4,\)"),
    ],
)
def test_filmstrip_errors(batch, options, message):
    with pytest.raises(ValueError, match=message):
        plot.filmstrip(batch, **{"field": ("obs", "pixels"), **options})


def test_errors(state):
    with pytest.raises(ValueError, match="`state` must be this buffer's state"):
        plot.rings(BUFFER)
    with pytest.raises(ValueError, match="Leave `state` out"):
        plot.rings(jaxreplay.Stateful(BUFFER, state), state)
    with pytest.raises(ValueError, match="pass each of its buffers"):
        plot.rings(jaxreplay.Mixture({"a": BUFFER}), {"a": state})
    with pytest.raises(ValueError, match=r"`envs` must list .* from 0 to 1"):
        plot.rings(BUFFER, state, envs=[2])
    with pytest.raises(ValueError, match="outside `jit`"):
        jax.jit(plot.priorities)(BUFFER, state)
    with pytest.raises(ValueError, match="never added to this state"):
        plot.ages(BUFFER, state, batch=one_row(FRAMES))
    with pytest.raises(ValueError, match="needs the field `reward`"):
        plot.returns(jaxreplay.Buffer(4), jaxreplay.Buffer(4).init({"x": 0}))
    with pytest.raises(TypeError, match="`batch` must be a `Batch`"):
        plot.filmstrip(FRAMES)
    with pytest.raises(TypeError, match="`ax` must be one Matplotlib `Axes`"):
        plot.ages(BUFFER, state, ax=Figure())


def test_missing_matplotlib_names_the_fix(state, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.rings(BUFFER, state)


@pytest.mark.slow
def test_importing_does_not_import_matplotlib():
    code = "import sys, jaxreplay.plot; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
