"""The plain reading of each marker, in small cases worked out by hand."""

import logged_episodes
import numpy as np
import pytest
from helpers import everything

import jaxreplay
from jaxreplay import datasets

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def shown(data, **options):
    return logged_episodes.shown(datasets.load(data, **options))


JUMP = {"obs": [0, 1, 10], "next_obs": [1, 2, 11], "reward": [1.0, 2.0, 4.0]}
FIVE = {"obs": [0, 1, 2, 10, 11]}
SIX = {"obs": [0, 1, 2, 10, 11, 12]}
NEVER = [0, 0, 0]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({"terminals": NEVER, "timeouts": NEVER}, {}),
        ({"terminals": NEVER}, {}),
        ({"timeouts": NEVER}, {}),
        ({"done": NEVER}, {}),
        ({"done": NEVER}, {"ends": "terminated"}),
        ({"done": NEVER, "terminated": NEVER}, {}),
        ({"episode": NEVER}, {}),
        ({"is_first": [1, 0, 0]}, {}),
    ],
)
def test_an_unmarked_jump_is_a_truncation(flags, options):
    assert shown(JUMP | flags, **options) == "0>1 1>2X 10>11X"


def test_no_return_crosses_an_unmarked_jump():
    steps = datasets.load(JUMP | {"terminals": NEVER, "timeouts": NEVER})
    buffer = jaxreplay.Buffer(8, view=jaxreplay.Transitions(3, discount=1.0))
    state = buffer.extend(buffer.init({name: x[0] for name, x in steps.items()}), steps)
    assert everything(buffer, state).data["reward"].tolist() == [3, 2, 4]


def test_noisy_next_observations_can_be_left_out():
    data = {"obs": [0.0, 1, 2], "nobs": [1.5, 2.5, 3.5], "terms": [0, 0, 1], "truncs": NEVER}
    assert shown(data) == "0>1.5X 1>2.5X 2>3.5T"
    assert shown(data, rename={"nobs": None}) == "0>1 1>2 2>2T"


def test_a_trip_through_float32_is_not_a_jump():
    obs = np.array([0.1, 0.2, 0.3])
    data = {"obs": obs[:-1], "next_obs": obs[1:].astype("f4").astype("f8"), "done": [0, 0]}
    assert shown(data) == "0.1>0.2 0.2>0.3X"


@pytest.mark.parametrize("flags", [{"dones": [0] * 6}, {"terminals": [0] * 6}, {}])
def test_a_time_limit_splits_unmarked_episodes(flags):
    assert shown(SIX | flags, time_limit=3) == "0>1 1>2X 10>11 11>12X"
    whole = "0>1 1>2 2>3X 10>11 11>12 12>13X"
    assert shown(SIX | flags | {"next_obs": [1, 2, 3, 11, 12, 13]}, time_limit=3) == whole
    assert shown(flags | {"obs": [0, 1, 2, 3, 10, 11, 12, 13], "act": [1] * 6}, time_limit=3) == (
        whole
    )
    unbroken = {"obs": np.arange(6), "next_obs": np.arange(1, 7)}
    assert shown(unbroken | flags, time_limit=3) == "0>1 1>2 2>3X 3>4 4>5 5>6X"


def test_a_true_termination_at_the_limit_stays_one_if_others_there_are_unflagged():
    data = SIX | {"terminals": [0, 0, 0, 0, 0, 1], "episode": [0, 0, 0, 1, 1, 1]}
    assert shown(data, time_limit=3) == "0>1 1>2X 10>11 11>12 12>12T"


@pytest.mark.parametrize(
    ("name", "values", "if_terminated"),
    [
        ("episode_starts", [1, 0, 0, 1, 0], "0>1 1>2 2>2T 10>11X"),
        ("episode_starts", [0, 3], "0>1 1>2 2>2T 10>11X"),
        ("is_first", [True, False, False, True, False], "0>1 1>2 2>2T 10>11X"),
        ("episode_terminals", [0, 0, 1, 0, 1], "0>1 1>2 2>2T 10>11 11>11T"),
        ("is_last", [0, 0, 1, 0, 1], "0>1 1>2T 10>11T"),
        ("indices", [3], "0>1 1>2 2>2T 10>11 11>11T"),
        ("episode_ends", [3, 5], "0>1 1>2 2>2T 10>11 11>11T"),
        ("episode_ends", [2, 4], "0>1 1>2 2>2T 10>11 11>11T"),
        ("episode_ends", [0, 0, 1, 0, 1], "0>1 1>2 2>2T 10>11 11>11T"),
        ("episode_lengths", [3, 2], "0>1 1>2 2>2T 10>11 11>11T"),
    ],
)
def test_each_marker_keeps_a_reset_out_of_next_obs(name, values, if_terminated):
    data = FIVE | {name: values}
    with pytest.raises(ValueError, match=f"`{name}` says where episodes end.*ends='truncated'"):
        datasets.load(data)
    assert shown(data, ends="terminated") == if_terminated
    assert shown(data, ends="truncated") == "0>1 1>2X 10>11X"
    assert shown(data | {"terminals": [0] * 5}) == "0>1 1>2X 10>11X"
    steps = datasets.load(data, ends="truncated")
    if len(values) == 5:
        assert steps[name].tolist() == [values[0], values[1], values[3]]
    else:
        assert name not in steps


@pytest.mark.parametrize(
    "extra",
    [
        {"indices": [0, 1, 2, 3, 4]},
        {"episode_lengths": [1, 2, 3, 4, 5]},
        {"masks": np.eye(5)},
        {"discount": [0.99] * 5},
        {"terms": [0.5, 0, 2, 0, 0]},
        {"is_first": np.ones((5, 2))},
        {"episode_ends": [np.nan] * 5},
    ],
)
def test_a_field_that_only_has_a_markers_name_is_an_ordinary_field(extra):
    data = FIVE | {"terminals": [0, 0, 1, 0, 1]} | extra
    assert shown(data, ends="terminated") == "0>1 1>2 2>2T 10>11 11>11T"
    ((name, values),) = extra.items()
    np.testing.assert_array_equal(datasets.load(data, ends="terminated")[name], values)


@pytest.mark.parametrize(
    "name", ["truncs", "time_outs", "infos/TimeLimit.truncated", "next/truncated", "next.truncated"]
)
@pytest.mark.parametrize("flag", [{"terminals": [0, 0, 0, 0, 1]}, {"dones": [0, 0, 1, 0, 1]}])
def test_a_second_flag_for_truncations(flag, name):
    data = FIVE | flag | {name: [0, 0, 1, 0, 0]}
    assert shown(data) == "0>1 1>2X 10>11 11>11T"
    assert name.partition("/")[0] in datasets.load(data)


@pytest.mark.parametrize("name", ["is_terminal", "terms", "next/terminated", "infos/terminated"])
@pytest.mark.parametrize("flag", [{"timeouts": [0, 0, 1, 0, 0]}, {"dones": [0, 0, 1, 0, 1]}])
def test_a_second_flag_for_terminations(flag, name):
    assert shown(FIVE | flag | {name: [0, 0, 0, 0, 1]}) == "0>1 1>2X 10>11 11>11T"


@pytest.mark.parametrize("flag", [{"is_terminal": [0, 0, 0, 0, 1]}, {"not_done": [1, 1, 1, 1, 0]}])
def test_beside_a_clearer_flag_terminals_marks_every_end(flag):
    assert shown(FIVE | {"terminals": [0, 0, 1, 0, 1]} | flag) == "0>1 1>2X 10>11 11>11T"


def test_ogbench_files_flag_the_final_observation():
    data = SIX | {"terminals": [0, 0, 1] * 2}
    real = "0>1 1>2X 10>11 11>12X"
    assert shown(data, ends="truncated") == shown(data, time_limit=2) == real
    assert shown(data, format="ogbench") == real
    assert shown(data, rename={"terminals": "is_last"}, time_limit=2) == real


TWO = {"obs": [0, 1, 10, 11], "next_obs": [1, 2, 11, 12], "terminals": [0, 1, 0, 1]}


@pytest.mark.parametrize("name", ["masks", "discount"])
def test_a_zero_discount_marks_the_true_terminations(name):
    data = TWO | {name: [1, 1, 1, 0]}
    assert shown(data) == "0>1 1>2X 10>11 11>12T"
    assert datasets.load(data)[name].tolist() == [1, 1, 1, 0]
    never = TWO | {name: [1, 1, 1, 1]}
    assert shown(never, ends="truncated") == "0>1 1>2X 10>11 11>12X"
    assert shown(never, ends="terminated") == "0>1 1>2T 10>11 11>12T"

    inside = TWO | {name: [0, 1, 1, 1]}
    assert shown(inside, rename={name: "not_done"}) == "0>1T 1>2X 10>11 11>12X"
    assert shown(inside, rename={name: "weight"}, ends="terminated") == "0>1 1>2T 10>11 11>12T"


def test_a_last_row_that_may_or_may_not_be_a_step():
    data = FIVE | {"terminals": [0, 0, 1, 0, 1], "masks": [1, 1, 1, 1, 0]}
    as_step = shown(data)
    assert as_step == shown(data, rename={"terminals": "done"}) == "0>1 1>2X 10>11 11>11T"
    assert shown(data, rename={"terminals": "is_last"}) == "0>1 1>2X 10>11T"


DRQ = {"obs": [0, 1, 2, 3], "actions": [0, 7, 8, 9], "rewards": [0, 1, 2, 4]}


@pytest.mark.parametrize("lagged", [("action", "reward"), ["actions", "rewards"]])
def test_lagged_fields(lagged):
    data = DRQ | {"logp": [0, -1, -2, -3], "qpos": [5, 6, 7, 8]}
    steps = datasets.load(data, ends="truncated", lagged=[*lagged, "logp"])
    assert steps["action"].tolist() == [7, 8, 9]
    assert steps["reward"].tolist() == [1, 2, 4]
    assert steps["logp"].tolist() == [-1, -2, -3]
    assert steps["qpos"].tolist() == [5, 6, 7]
    assert shown(data, ends="truncated", lagged=lagged) == "0>1 1>2 2>3X"
    assert shown(data | {"terminated": [0, 0, 0, 1]}, ends="terminated", lagged=lagged) == (
        "0>1 1>2 2>3T"
    )
    assert shown([data | {"terminated": [0, 0, 1, 0]}], lagged=lagged) == "0>1 1>2 2>3T"


def test_a_lagged_discount_and_zeros_that_are_no_dummies():
    episode = DRQ | {"discount": [1, 1, 1, 0]}
    steps = datasets.load([episode], lagged=("action", "reward", "discount"))
    assert steps["discount"].tolist() == [1, 1, 0]
    assert steps["terminated"].tolist() == [False, False, True]
    # Here a first row of zeros is nothing special.
    common = DRQ | {"actions": [0, 1, 0, 1], "rewards": [0, 0, 0, 1]}
    assert shown(common, ends="truncated") == "0>1 1>2 2>3X"


def test_rewards_in_final_rows_are_not_lost_silently():
    data = DRQ | {"actions": [7, 8, 9, 6], "is_last": [0, 0, 0, 1], "is_terminal": [0, 0, 0, 1]}
    with pytest.raises(ValueError, match="`rewards` isn't 0 on rows that are not steps"):
        datasets.load(data)
    assert datasets.load(data, lagged=("reward",))["reward"].tolist() == [1, 2, 4]
    assert datasets.load(data, rename={"is_last": "done"})["reward"].tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("more", "lagged", "words"),
    [
        ({}, "rewardz", r"`lagged` may name only \['action', 'reward'\]"),
        ({}, "obs", "`lagged` may name only"),
        ({}, [1], "`lagged` must be names"),
        (
            {"rewards": [1, 2, 4], "actions": [7, 8, 9]},
            "reward",
            r"if lagged for each observation.*'reward': \(3,",
        ),
        ({"nobs": [1, 2, 3, 3]}, "reward", "in data without `next_obs`"),
        ({"actions": [7, 8, 9], "done": [1, 0, 0]}, "reward", "each episode's final observation"),
    ],
)
def test_lagged_is_checked(more, lagged, words):
    with pytest.raises(ValueError, match=words):
        datasets.load(DRQ | more, ends="truncated", lagged=lagged)


def test_lagged_without_the_next_observations():
    options = {"lagged": ("action", "reward"), "rename": {"nobs": None}, "ends": "truncated"}
    assert datasets.load(DRQ | {"nobs": [1, 2, 3, 3]}, **options)["action"].tolist() == [7, 8, 9]


def test_an_alias_that_was_not_chosen_marks_nothing():
    data = FIVE | {"episode": [0, 0, 0, 1, 1], "traj_id": [0, 1, 2, 3, 4]}
    assert shown(data, ends="truncated") == "0>1 1>2X 10>11X"


def test_infos_whose_keys_differ_give_their_flags():
    infos = [{}, {}, {"TimeLimit.truncated": True, "final": np.ones(2)}, {}, {}]
    with pytest.warns(UserWarning, match="Left out `infos/final`"):
        assert shown(FIVE | {"dones": ENDED, "infos": infos}) == "0>1 1>2X 10>11 11>11T"


def test_a_flag_of_the_wrong_length():
    with pytest.raises(ValueError, match="`terminal` doesn't fit 5 rows"):
        datasets.load(FIVE | {"act": [1] * 5, "indices": [3], "terminal": [1, 1, 1]})


def test_fields_inside_a_wrapper():
    data = {"data": {"img": FIVE["obs"], "action": [1, 2, 3, 4, 5]}, "meta/episode_ends": [3, 5]}
    with pytest.raises(ValueError, match=r"it has \['data/img', 'data/action', 'meta/episode_"):
        datasets.load(data)
    steps = datasets.load(data, rename={"data/img": "obs"}, ends="truncated")
    assert steps["next_obs"].tolist() == [1, 2, 11]
    assert steps["action"].tolist() == steps["data"]["action"].tolist() == [1, 2, 4]
    data["data"]["state"] = data["data"].pop("img")
    assert shown(data, ends="truncated") == "0>1 1>2X 10>11X"


ENDED = [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    "other", [{"dones": ENDED}, {"episode": [0, 0, 0, 1, 1]}, {"timeouts": [0] * 5}]
)
def test_a_time_limit_applies_to_a_flag_that_is_set_at_every_end(other):
    assert shown(FIVE | {"terminals": ENDED} | other, time_limit=3) == "0>1 1>2X 10>11 11>11T"


def test_an_argument_that_agrees_with_the_flags():
    data = FIVE | {"terminals": [0, 0, 0, 0, 1], "timeouts": [0, 0, 1, 0, 0]}
    assert shown(data, time_limit=3) == shown(data) == "0>1 1>2X 10>11 11>11T"


def test_an_argument_settles_a_flag_that_is_set_at_the_truncations_too():
    data, right = FIVE | {"terminals": ENDED}, "0>1 1>2X 10>11 11>11T"
    assert shown(data | {"truncs": [0, 0, 1, 0, 0]}, time_limit=3) == right
    assert shown(data | {"infos/TimeLimit.truncated": [0, 0, 1, 0, 0]}) == right


@pytest.mark.parametrize("name", ["truncs", "is_terminal", "episode_terminals"])
def test_a_marker_that_is_never_set_does_not_stop_the_time_limit(name):
    data = SIX | {"terminals": [0] * 6, name: [0] * 6}
    assert shown(data, time_limit=3) == "0>1 1>2X 10>11 11>12X"


@pytest.mark.parametrize("more", [{}, {"episode": [0, 0, 0, 1, 1]}])
def test_a_mask_that_is_0_at_time_limits_too(more):
    data = FIVE | {"timeouts": [0, 0, 1, 0, 0], "masks": [1, 1, 0, 1, 0]} | more
    assert shown(data) == "0>1 1>2X 10>11 11>11T"


def test_ends_that_both_flags_miss():
    data = FIVE | {"terminals": [0] * 5, "timeouts": [0] * 5, "indices": [3]}
    assert shown(data) == "0>1 1>2X 10>11X"


@pytest.mark.parametrize(
    "markers",
    [{"done": [0] * 5, "next/done": ENDED}, {"episode": [0] * 5, "episode_lengths": [3, 2]}],
)
def test_ends_that_only_an_extra_field_shows(markers):
    assert shown(FIVE | markers, ends="truncated") == "0>1 1>2X 10>11X"
    assert shown(FIVE | markers, ends="terminated") == "0>1 1>2 2>2T 10>11 11>11T"


@pytest.mark.parametrize("flags", [{"dones": [0] * 6}, {"terminals": [0] * 6}, {}])
def test_a_time_limit_splits_files_of_whole_episodes(flags):
    assert shown([SIX | flags] * 2, time_limit=3) == " ".join(["0>1 1>2X 10>11 11>12X"] * 2)


def test_a_time_limit_that_does_not_divide_a_file():
    with pytest.raises(ValueError, match="has 6 steps"):
        datasets.load([SIX], time_limit=4)


def test_dones_in_a_row_that_are_not_a_held_success():
    one_step = {"obs": [0, 10, 20], "dones": [1, 1, 1]}
    assert shown([one_step], ends="terminated") == "0>0T 10>10T 20>20T"
    some = {"obs": [0, 1, 10, 20, 30, 31], "dones": [0, 1, 1, 1, 0, 1]}
    assert shown([some], ends="terminated") == "0>1 1>1T 10>10T 20>20T 30>31 31>31T"


def test_an_episode_may_have_a_scalar_marker():
    parts = [{"obs": [0, 1], "is_terminal": True}, {"obs": [10, 11], "is_terminal": False}]
    assert shown([part | {"act": [1]} for part in parts]) == "0>1T 10>11X"


def test_pymarl_pads_after_the_final_observation():
    episode = {"obs": [10, 11, 12, 0, 0], "terminated": [0, 1, 0, 0, 0], "filled": [1, 1, 1, 0, 0]}
    at_limit = {"obs": [20, 21, 22, 23, 24], "terminated": [0] * 5, "filled": [1] * 5}
    assert shown(episode) == "10>11 11>12T"
    assert shown([at_limit, episode]) == "20>21 21>22 22>23 23>24X 10>11 11>12T"


def test_cleanrl_flags_each_first_row():
    data = FIVE | {"dones": [0, 0, 0, 1, 0]}
    assert shown(data, rename={"dones": "is_first"}, time_limit=3) == "0>1 1>2X 10>11X"
