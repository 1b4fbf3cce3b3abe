"""Small cases worked out by hand. Each choice that a message offers is followed."""

import numpy as np
import pytest
from helpers import everything

import jaxreplay
from jaxreplay import datasets

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def shown(data, **options):
    """The steps as text: `a>b` has `obs` a and `next_obs` b; T is terminated and X truncated."""
    steps = datasets.load(data, **options)
    columns = (steps[name].tolist() for name in ("obs", "next_obs", "terminated", "truncated"))
    return " ".join(f"{a:g}>{b:g}{'T' * t}{'X' * x}" for a, b, t, x in zip(*columns, strict=True))


def warned(words, data, **options):
    with pytest.warns(UserWarning, match=words):
        return shown(data, **options)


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
    words = r"At 1 of 3 steps, first at row 1.*rename=\{'next_obs': None\}"
    assert warned(words, JUMP | flags, **options) == "0>1 1>2X 10>11X"


def test_no_return_crosses_an_unmarked_jump():
    with pytest.warns(UserWarning, match="no episode end is marked"):
        steps = datasets.load(JUMP | {"terminals": NEVER, "timeouts": NEVER})
    buffer = jaxreplay.Buffer(8, view=jaxreplay.Transitions(3, discount=1.0))
    state = buffer.extend(buffer.init({name: x[0] for name, x in steps.items()}), steps)
    assert everything(buffer, state).data["reward"].tolist() == [3, 2, 4]


def test_noisy_next_observations_can_be_left_out():
    data = {"obs": [0.0, 1, 2], "nobs": [1.5, 2.5, 3.5], "terms": [0, 0, 1], "truncs": NEVER}
    assert warned(r"At 2 of 3.*'nobs': None", data) == "0>1.5X 1>2.5X 2>3.5T"
    assert shown(data, rename={"nobs": None}) == "0>1 1>2 2>2T"


def test_a_trip_through_float32_is_not_a_jump():
    obs = np.array([0.1, 0.2, 0.3])
    data = {"obs": obs[:-1], "next_obs": obs[1:].astype("f4").astype("f8"), "done": [0, 0]}
    assert shown(data) == "0.1>0.2 0.2>0.3X"


def test_resets_stored_as_next_observations():
    data = {"obs": [0, 1, 10, 11, 20, 21], "nobs": [1, 10, 11, 20, 21, 30], "timeouts": [0, 1] * 3}
    warned(r"At all 2 truncations.*rename=\{'nobs': None\}", data)
    assert shown(data, rename={"nobs": None}) == "0>1X 10>11X 20>21X"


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


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ({"timeouts": [0, 0, 1, 0, 0]}, {"time_limit": 2}, "`timeouts` marks the time limits"),
        ({"timeouts": [0, 0, 1, 0, 0]}, {"ends": "truncated"}, "`timeouts` marks the time limits"),
        ({"done": [0, 0, 1, 0, 1]}, {"ends": "truncated"}, "`terminals` says which"),
        ({"episode": [0, 0, 0, 1, 1]}, {"time_limit": 1}, "the episode that ends at row 2 has 3"),
    ],
)
def test_an_argument_that_cannot_apply_is_said_so(flags, options, reason):
    data = FIVE | flags | {"terminals": [0, 0, 0, 0, 1]}
    words = f"`{next(iter(options))}` has no effect, since {reason}.* Leave it out"
    assert warned(words, data, **options) == shown(data) == "0>1 1>2X 10>11 11>11T"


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


@pytest.mark.parametrize("marker", [{"episode_ends": [3, 9]}, {"episode_lengths": [3, 3]}])
def test_offsets_that_do_not_fit_are_reported(marker):
    warned("doesn't fit the steps, so it marks no episodes", FIVE | marker, ends="truncated")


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


@pytest.mark.parametrize("name", ["late", "infos/late", "data/late"])
def test_an_unknown_flag_beside_a_lone_one(name):
    data = FIVE | {"dones": [0, 0, 1, 0, 1], "cost": [0, 2, 0, 0, 0], "on": [1] * 5}
    if name.startswith("data"):
        data = {f"data/{key}": value for key, value in data.items()}
    data[name] = [0, 0, 1, 0, 0]
    words = rf"but `{name}` may be another.*\{{'{name}': 'truncated'\}}.*\{{'{name}': '{name}'\}}"
    assert warned(words, data, ends="terminated") == "0>1 1>2 2>2T 10>11 11>11T"
    assert shown(data, rename={name: "truncated"}) == "0>1 1>2X 10>11 11>11T"
    assert shown(data, rename={name: name}, ends="terminated") == "0>1 1>2 2>2T 10>11 11>11T"


def test_terminals_that_are_set_at_time_limits_too():
    data = FIVE | {"terminals": [0, 0, 1, 0, 1], "timeouts": [0, 0, 1, 0, 0]}
    as_given = warned("'terminals': 'done'.*'terminals': 'terminated'", data)
    assert as_given == shown(data, rename={"terminals": "terminated"})
    assert as_given == "0>1 1>2 2>2TX 10>11 11>11T"
    assert shown(data, rename={"terminals": "done"}) == "0>1 1>2X 10>11 11>11T"


def test_only_terminals():
    data = FIVE | {"terminals": [0, 0, 0, 0, 1]}
    assert warned("Only `terminals`.*`time_limit=N`", data) == "0>1 1>2 2>10 10>11 11>11T"
    assert shown(data, time_limit=3) == "0>1 1>2X 10>11 11>11T"
    assert shown(data, ends="terminated") == "0>1 1>2 2>10 10>11 11>11T"


def test_ogbench_files_flag_the_final_observation():
    data = SIX | {"terminals": [0, 0, 1] * 2}
    warned("ends='truncated'.*time_limit=N.*'terminals': 'is_last'", data)
    real = "0>1 1>2X 10>11 11>12X"
    assert shown(data, ends="truncated") == shown(data, time_limit=2) == real
    assert shown(data, rename={"terminals": "is_last"}, time_limit=2) == real


def test_final_observations_in_episodes_of_different_lengths():
    data = FIVE | {"terminals": [0, 0, 1, 0, 1]}
    words = "one longer than `time_limit`.*'terminals': 'is_last'.*'terminals': 'terminated'"
    as_steps = warned(words, data, time_limit=2)
    assert as_steps == shown(data, rename={"terminals": "terminated"}, time_limit=2)
    assert as_steps == "0>1X 2>2T 10>11X"
    assert shown(data, rename={"terminals": "is_last"}, time_limit=2) == "0>1 1>2X 10>11T"


@pytest.mark.parametrize("name", ["terminals", "dones"])
def test_a_flag_that_is_repeated_on_the_final_observation(name):
    data = {"obs": [0, 1, 2, 3, 4], name: [0, 0, 0, 1, 1]}
    plain = {"terminals": "terminated", "dones": "done"}[name]
    words = f"two rows in a row.*'{name}': '{plain}'"
    assert warned(words, data, ends="terminated") == "0>1 1>2 2>3 3>4T"
    assert shown(data, rename={name: plain}, ends="terminated") == "0>1 1>2 2>3 3>3T 4>4T"

    twenty = {"obs": np.arange(100), name: np.tile(data[name], 20)}
    steps = datasets.load(twenty, time_limit=4)
    assert steps["obs"].tolist() == [x for x in range(100) if x % 5 < 4]
    assert steps["truncated"].tolist() == [False, False, False, True] * 20
    assert (steps["next_obs"] == steps["obs"] + 1).all()


def test_a_repeated_flag_beside_timeouts():
    data = SIX | {"terminals": [0, 1, 1, 0, 0, 0], "timeouts": [0, 0, 0, 0, 0, 1]}
    assert warned("two rows in a row", data) == "0>1 1>2T 10>11 11>12X"


TWO = {"obs": [0, 1, 10, 11], "next_obs": [1, 2, 11, 12], "terminals": [0, 1, 0, 1]}


def test_terminations_that_pile_up_at_one_length():
    assert warned("longest episodes all terminated.*2 of the 2", TWO) == "0>1 1>2T 10>11 11>12T"
    assert shown(TWO, ends="terminated") == "0>1 1>2T 10>11 11>12T"
    assert shown(TWO, ends="truncated") == shown(TWO, time_limit=2) == "0>1 1>2X 10>11 11>12X"


@pytest.mark.parametrize("name", ["masks", "discount"])
def test_a_zero_discount_marks_the_true_terminations(name):
    data = TWO | {name: [1, 1, 1, 0]}
    assert shown(data) == "0>1 1>2X 10>11 11>12T"
    assert datasets.load(data)[name].tolist() == [1, 1, 1, 0]
    words = f"`ends` has no effect, since `{name}` says"
    assert warned(words, data, ends="terminated") == "0>1 1>2X 10>11 11>12T"

    never = TWO | {name: [1, 1, 1, 1]}
    assert warned("never 0", never) == shown(never, ends="truncated") == "0>1 1>2X 10>11 11>12X"
    assert shown(never, ends="terminated") == "0>1 1>2T 10>11 11>12T"

    inside = TWO | {name: [0, 1, 1, 1]}
    assert warned(f"0 at 1 steps inside.*'{name}': 'not_done'", inside) == "0>1 1>2X 10>11 11>12X"
    assert shown(inside, rename={name: "not_done"}) == "0>1T 1>2X 10>11 11>12X"
    assert shown(inside, rename={name: "weight"}, ends="terminated") == "0>1 1>2T 10>11 11>12T"


def test_a_last_row_that_may_or_may_not_be_a_step():
    data = FIVE | {"terminals": [0, 0, 1, 0, 1], "masks": [1, 1, 1, 1, 0]}
    as_step = warned("'terminals': 'is_last'.*'terminals': 'done'", data)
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


def test_data_that_looks_lagged():
    warned(r"lagged=\('action', 'reward'\)", DRQ, ends="truncated")
    episode = DRQ | {"discount": [1, 1, 1, 0]}
    warned(r"lagged=\('action', 'reward', 'discount'\)", [episode])
    steps = datasets.load([episode], lagged=("action", "reward", "discount"))
    assert steps["discount"].tolist() == [1, 1, 0]
    assert steps["terminated"].tolist() == [False, False, True]
    # Here a first row of zeros is nothing special.
    common = DRQ | {"actions": [0, 1, 0, 1], "rewards": [0, 0, 0, 1]}
    assert shown(common, ends="truncated") == "0>1 1>2 2>3X"


def test_rewards_in_final_rows_are_not_lost_silently():
    data = DRQ | {"actions": [7, 8, 9, 6], "is_last": [0, 0, 0, 1], "is_terminal": [0, 0, 0, 1]}
    warned(r"1 rewards are left out.*lagged=\('reward',\).*'is_last': 'done'", data)
    assert datasets.load(data, lagged=("reward",))["reward"].tolist() == [1, 2, 4]
    assert datasets.load(data, rename={"is_last": "done"})["reward"].tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("more", "lagged", "words"),
    [
        ({}, "rewardz", "`lagged` names `rewardz`, but it may name only action, reward"),
        ({}, "obs", "`lagged` names `obs`"),
        ({}, [1], "`lagged` must be names"),
        ({"rewards": [1, 2, 4], "actions": [7, 8, 9]}, "reward", "has 3.*remove it from `lagged`"),
        ({"nobs": [1, 2, 3, 3]}, "reward", r"Leave `lagged` out, or pass `rename=\{'nobs': None"),
        ({"actions": [7, 8, 9], "done": [1, 0, 0]}, "reward", "each episode's final observation"),
    ],
)
def test_lagged_is_checked(more, lagged, words):
    with pytest.raises(ValueError, match=words):
        datasets.load(DRQ | more, ends="truncated", lagged=lagged)


def test_lagged_without_the_next_observations():
    options = {"lagged": ("action", "reward"), "rename": {"nobs": None}, "ends": "truncated"}
    assert datasets.load(DRQ | {"nobs": [1, 2, 3, 3]}, **options)["action"].tolist() == [7, 8, 9]


def test_a_marker_that_the_final_observations_contradict():
    data = SIX | {"timeouts": [0, 1, 0, 1], "masks": [0, 1, 1, 1]}
    ignored = warned("Ignored the episode ends in `masks`.*another name", data)
    assert ignored == shown(data, rename={"masks": "weight"}) == "0>1 1>2X 10>11 11>12X"


def test_an_alias_that_was_not_chosen_marks_nothing():
    data = FIVE | {"episode": [0, 0, 0, 1, 1], "traj_id": [0, 1, 2, 3, 4]}
    assert shown(data, ends="truncated") == "0>1 1>2X 10>11X"


def test_a_group_named_next_that_is_not_the_steps_next():
    data = {"obs": [0, 1, 2], "done": [0, 1], "next": {"obs": [7, 8, 9], "reward": [4, 5, 6]}}
    assert shown(data, ends="terminated") == "0>1 1>2T"
    assert "reward" not in datasets.load(data, ends="terminated")


def test_infos_whose_keys_differ_give_their_flags():
    infos = [{}, {}, {"TimeLimit.truncated": True, "final": np.ones(2)}, {}, {"truncs": [1, 2]}]
    data = FIVE | {"dones": [0, 0, 1, 0, 1], "infos": infos}
    assert warned("Left out `infos/final`.*`infos/truncs`", data) == "0>1 1>2X 10>11 11>11T"


def test_a_flag_of_the_wrong_length():
    with pytest.raises(ValueError, match=r"`terminated` has 3 rows for 5 steps.*each episode"):
        datasets.load(FIVE | {"act": [1] * 5, "indices": [3], "terminal": [1, 1, 1]})


def test_fields_inside_a_wrapper():
    data = {"data": {"img": FIVE["obs"], "action": [1, 2, 3, 4, 5]}, "meta/episode_ends": [3, 5]}
    with pytest.raises(ValueError, match=r"its fields are data/action, data/img, meta/episode_"):
        datasets.load(data)
    steps = datasets.load(data, rename={"data/img": "obs"}, ends="truncated")
    assert steps["next_obs"].tolist() == [1, 2, 11]
    assert steps["action"].tolist() == steps["data"]["action"].tolist() == [1, 2, 4]
    data["data"]["state"] = data["data"].pop("img")
    assert shown(data, ends="truncated") == "0>1 1>2X 10>11X"


def test_a_warning_that_may_explain_an_error_comes_with_it():
    with pytest.raises(ValueError, match="`late` may be another"):
        datasets.load(FIVE | {"done": [0, 0, 1, 0, 1], "late": [0, 0, 1, 0, 0]})


def test_warnings_point_at_the_caller():
    with pytest.warns(UserWarning, match="Only `terminals`") as caught:
        datasets.load(FIVE | {"terminals": [0, 0, 0, 0, 1]})
    assert [warning.filename for warning in caught] == [__file__]
