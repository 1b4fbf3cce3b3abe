"""Data that contradicts its reading is refused, and each choice in the message gives its steps."""

import numpy as np
import pytest
from logged_episodes import shown

from jaxreplay import datasets

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIVE, ENDED = {"obs": [0, 1, 2, 10, 11]}, [0, 0, 1, 0, 1]
SIX = {"obs": [0, 1, 2, 10, 11, 12]}
TWO = {"obs": [0, 1, 10, 11], "next_obs": [1, 2, 11, 12], "terminals": [0, 1, 0, 1]}
DRQ = {"obs": [0, 1, 2, 3], "actions": [0, 7, 8, 9], "rewards": [0, 1, 2, 4]}
PATH = np.array([0, 1, 2, 10, 11, 20, 21, 22])
RESETS = {"obs": PATH[:-1], "terminated": PATH[1:] == 2, "truncated": PATH[1:] == 11}
WITHOUT_RESETS = "0>1 1>2T 10>11X 20>21 21>22X"
SHARD = {"obs": [0, 1], "next_obs": [1, 2], "dones": [0, 0]}
LAST_SHARD = {"obs": [2, 3], "next_obs": [3, 4], "dones": [0, 1]}
TERMINATED, TRUNCATED = {"ends": "terminated"}, {"ends": "truncated"}
MIXED = "0>1 1>2X 10>11 11>11T"

# The data, the arguments, and the steps for each piece of advice. That is an argument to add, as
# the message spells it, or the message's words and the arguments that they stand for.
CASES = {
    "only terminals": (
        FIVE | {"terminals": [0, 0, 0, 0, 1]},
        {},
        {"ends='terminated'": "0>1 1>2 2>10 10>11 11>11T", ("time_limit=N", "time_limit=3"): MIXED},
    ),
    "terminals at one length": (
        TWO,
        {},
        {"ends='terminated'": "0>1 1>2T 10>11 11>12T", "ends='truncated'": "0>1 1>2X 10>11 11>12X"},
    ),
    "a mask that is never 0": (
        TWO | {"masks": [1] * 4},
        {},
        {"ends='terminated'": "0>1 1>2T 10>11 11>12T", "ends='truncated'": "0>1 1>2X 10>11 11>12X"},
    ),
    "a mask that is 0 inside": (
        TWO | {"masks": [0, 1, 1, 1]},
        {},
        {
            "format='ogbench'": "0>1 1>2X 10>11 11>12X",
            (
                "rename={'masks': 'masks'}",
                "rename={'masks': 'masks'}, ends='truncated'",
            ): "0>1 1>2X 10>11 11>12X",
            "rename={'masks': 'not_done'}": "0>1T 1>2X 10>11 11>12X",
        },
    ),
    "terminals that include timeouts": (
        FIVE | {"terminals": ENDED, "timeouts": [0, 0, 1, 0, 0]},
        {},
        {
            "rename={'terminals': 'done'}": MIXED,
            "rename={'terminals': 'terminated'}": "0>1 1>2 2>2TX 10>11 11>11T",
        },
    ),
    "the same beside done": (
        FIVE | {"terminals": ENDED, "done": ENDED, "timeouts": [0, 0, 1, 0, 0]},
        {},
        {"rename={'terminals': None}": MIXED},
    ),
    "a second flag": (
        FIVE | {"dones": ENDED, "infos/late": [0, 0, 1, 0, 0]},
        {},
        {
            "rename={'infos/late': 'truncated'}": MIXED,
            (
                "rename={'infos/late': 'infos/late'}",
                "rename={'infos/late': 'infos/late'}, ends='terminated'",
            ): "0>1 1>2 2>2T 10>11 11>11T",
        },
    ),
    "a second flag in a wrapper": (
        {"data": FIVE | {"dones": ENDED, "late": [0, 0, 1, 0, 0]}},
        {},
        {"rename={'late': 'truncated'}": MIXED},
    ),
    "a second flag for all ends": (
        FIVE | {"dones": [0, 0, 0, 0, 1], "episode_dones": ENDED},
        TERMINATED,
        {
            (
                "rename={'dones': 'terminated', 'episode_dones': 'done'}",
                "rename={'dones': 'terminated', 'episode_dones': 'done'}, ends=None",
            ): MIXED
        },
    ),
    "a second flag for terminations": (
        FIVE | {"timeouts": [0, 0, 1, 0, 0], "fell": [0, 0, 0, 0, 1]},
        {},
        {"rename={'fell': 'terminated'}": MIXED},
    ),
    "an unknown flag": (
        FIVE | {"finished": ENDED},
        TRUNCATED,
        {"rename={'finished': 'done'}": "0>1 1>2X 10>11X"},
    ),
    "a doubled flag": (
        {"obs": range(10), "terminals": [0, 0, 0, 1, 1] * 2},
        TERMINATED,
        {
            "format='ogbench'": "0>1 1>2 2>3 3>4T 5>6 6>7 7>8 8>9T",
            "rename={'terminals': 'terminals'}": "0>1 1>2 2>3 3>3T 4>4T 5>6 6>7 7>8 8>8T 9>9T",
        },
    ),
    "a flag that stays set in a dict": (
        [{"obs": range(5), "act": [1] * 4, "terminated": [0, 0, 0, 1], "truncated": [0, 1, 1, 1]}],
        {},
        {"format='robomimic'": "0>1 1>2 2>3 3>4TX"},
    ),
    "a flag that stays set in an id": (
        SIX | {"done": [0, 1, 1, 0, 0, 1], "episode": [0, 0, 0, 1, 1, 1]},
        TERMINATED,
        {"format='robomimic'": "0>1 1>2 2>2T 10>11 11>12 12>12T"},
    ),
    "interleaved ids": (
        {"obs": [0, 10, 1, 11, 2, 12], "traj_id": [0, 1] * 3},
        TRUNCATED,
        {"format='rllib'": "0>1 1>2X 10>11 11>12X"},
    ),
    "an id in two files": (
        [SHARD | {"episode": [4, 4]}, LAST_SHARD | {"episode": [4, 4]}],
        {"time_limit": 4},
        {"format='rllib'": "0>1 1>2 2>3 3>4X"},
    ),
    "an episode in two files": (
        [SHARD, LAST_SHARD],
        {"time_limit": 4},
        {"format='rllib'": "0>1 1>2 2>3 3>4X"},
    ),
    "files that stop without a flag": (
        [{"obs": [0, 1], "truncated": [1]}, {"obs": [10, 11], "truncated": [0]}],
        {},
        {"ends='terminated'": "0>1X 10>11T", "ends='truncated'": "0>1X 10>11X"},
    ),
    "lengths that don't add up": (
        FIVE | {"episode_lengths": [3, 3], "done": ENDED},
        TRUNCATED,
        {"rename={'episode_lengths': None}": "0>1 1>2X 10>11X"},
    ),
    "ends past the data": (
        FIVE | {"episode_ends": [3, 9]},
        TRUNCATED,
        {"rename={'episode_ends': None}": "0>1 1>2 2>10 10>11X"},
    ),
    "a reward on a final row": (
        FIVE | {"rew": [1, 2, 4, 8, 16], "is_last": ENDED},
        TERMINATED,
        {
            "lagged='reward'": "0>1 1>2T 10>11T",
            "rename={'rew': 'rew'}": "0>1 1>2T 10>11T",
            (
                "rename their marker to 'done'",
                "rename={'is_last': 'done'}",
            ): "0>1 1>2 2>2T 10>11 11>11T",
        },
    ),
    "reset rows": (
        RESETS | {"reward": [1, 1, 0, 1, 0, 1, 1]},
        {},
        {"autoreset=True": "0>1 1>2T 10>11X 20>21X"},
    ),
    "reset rows and sparse rewards": (
        RESETS | {"next_obs": PATH[1:], "reward": [0, 1, 0, 0, 0, 0, 0]},
        {},
        {"autoreset=True": WITHOUT_RESETS},
    ),
    "reset rows after time limits": (
        {"obs": [0, 1, 10, 11, 20, 21, 30], "truncated": [1, 0] * 3 + [1]},
        {},
        {"autoreset=True": "0>1X 10>11X 20>21X"},
    ),
    "reset rows before a fixed start": (
        {"obs": [0, 1, 2, 0, 3, 0], "terminated": [0, 1, 0, 1, 0, 0], "truncated": [0] * 6},
        {},
        {"autoreset=True": "0>1 1>2T 0>3T"},
    ),
    "no reset rows": (
        TWO | {"reward": [0, 1, 0, 1]},
        TERMINATED | {"autoreset": True},
        {("Leave out `autoreset`", "autoreset=False"): "0>1 1>2T 10>11 11>12T"},
    ),
    "a flag that is set from the start": (
        [
            {"obs": range(3), "terminated": [1, 1, 1]},
            {"obs": [10, 11, 12], "terminated": [0, 1, 1]},
        ],
        {},
        {"format='robomimic'": "0>1 1>2 2>2T 10>11 11>12 12>12T"},
    ),
    "a second flag on first rows": (
        FIVE | {"terminated": [0, 0, 0, 0, 1], "first": [1, 0, 0, 1, 0]},
        {},
        {"rename={'first': 'is_first'}": MIXED},
    ),
    "a second flag beside ids": (
        FIVE | {"terminated": ENDED, "episode": [0, 0, 0, 1, 1], "at_limit": [0, 0, 1, 0, 0]},
        {},
        {"rename={'terminated': 'done', 'at_limit': 'truncated'}": MIXED},
    ),
    "resets that have rewards": (
        FIVE | {"rew": [1] * 5, "done": ENDED},
        TERMINATED | {"autoreset": True},
        {("leave out `autoreset`", "autoreset=False"): "0>1 1>2 2>2T 10>11 11>11T"},
    ),
    "resets as next observations": (
        {
            "obs": [0, 1, 10, 11, 20, 21],
            "after": [1, 10, 11, 20, 21, 30],
            "timeouts": [0, 1] * 3,
            "rew": [1] * 6,
        },
        {"rename": {"after": "next_obs"}},
        {
            "rename={'after': None}": "0>1X 10>11X 20>21X",
            (
                "add `rename={'next_obs': 'next_obs'}`",
                "rename={'after': 'next_obs', 'next_obs': 'next_obs'}",
            ): "0>1 1>10X 10>11 11>20X 20>21 21>30X",
        },
    ),
    "flags on first rows": (
        FIVE | {"nobs": [1, 2, 3, 11, 12], "dones": [0, 0, 0, 1, 0]},
        TERMINATED,
        {("rename it to 'is_first'", "rename={'dones': 'is_first'}"): "0>1 1>2 2>3T 10>11 11>12X"},
    ),
    "noisy next observations": (
        {"obs": [0.0, 1, 2], "nobs": [1.5, 2.5, 3.5], "done": [0, 0, 1]},
        {"time_limit": 3},
        {"rename={'nobs': None}": "0>1 1>2X"},
    ),
    "a limit that flags contradict": (
        FIVE | {"terminated": [0, 0, 1, 0, 0], "truncated": [0, 0, 0, 0, 1]},
        {"time_limit": 3},
        {("Leave it out", "time_limit=None"): "0>1 1>2 2>2T 10>11X"},
    ),
    "ends that flags contradict": (
        FIVE | {"terminals": [0, 0, 0, 0, 1], "done": ENDED},
        TRUNCATED,
        {
            ("Leave it out", "ends=None"): MIXED,
            ("rename them to None", "rename={'terminals': None}"): "0>1 1>2X 10>11X",
        },
    ),
    "a limit that is too short": (
        FIVE | {"timeouts": [0, 0, 1, 0, 0], "terminals": [0, 0, 0, 0, 1]},
        {"time_limit": 2},
        {("Pass the env's limit", "time_limit=3"): MIXED},
    ),
    "flags on final observations": (
        FIVE | {"terminals": ENDED},
        {"time_limit": 2},
        {"format='ogbench'": "0>1 1>2X 10>11T"},
    ),
    "valids without flags": (
        FIVE | {"valids": [1, 1, 1, 0, 0]},
        TRUNCATED,
        {("give it another name", "rename={'valids': 'x'}"): "0>1 1>2 2>10 10>11X"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_gives_the_right_steps(name):
    data, options, choices = CASES[name]
    with pytest.raises(ValueError, match=r"[Pp]ass|Leave|Remove") as caught:
        datasets.load(data, **options)
    for choice, expected in choices.items():
        words, arguments = choice if isinstance(choice, tuple) else (choice, choice)
        assert words in str(caught.value)
        assert shown(datasets.load(data, **options | eval(f"dict({arguments})"))) == expected


@pytest.mark.parametrize("data", [DRQ, [DRQ]])
@pytest.mark.parametrize("lagged", [(), ("reward",)])
def test_a_dummy_first_action(data, lagged):
    words = r"`format='dreamer'`.*`lagged=\('action', 'reward'\)`.*'actions': 'actions'"
    with pytest.raises(ValueError, match=words):
        datasets.load(data, ends="truncated", lagged=lagged)
    for options in ({"format": "dreamer"}, {"lagged": ("action", "reward")}):
        steps = datasets.load(data, ends="truncated", **options)
        assert (steps["action"].tolist(), steps["reward"].tolist()) == ([7, 8, 9], [1, 2, 4])
    steps = datasets.load(data, ends="truncated", lagged=lagged, rename={"actions": "actions"})
    assert steps["action"].tolist() == [0, 7, 8]


def test_a_reward_under_next_beside_another():
    data = {"obs": [0, 1], "done": [0, 0], "reward": [1, 2], "next/reward": [2, 4]}
    with pytest.raises(ValueError, match=r"could both be `reward`.*'next/reward': N.*'reward': N"):
        datasets.load(data)
    assert datasets.load(data, rename={"reward": None})["reward"].tolist() == [2]
    assert datasets.load(data, rename={"next/reward": None})["reward"].tolist() == [1]


def test_an_episode_whose_group_has_no_number():
    groups = {
        name: {"obs": [a, a + 1], "action": [1], "terminated": [1]}
        for name, a in (("demo_0", 0), ("extra", 10))
    }
    with pytest.raises(ValueError, match="Number the group of `extra/obs`, or rename that group"):
        datasets.load(groups)
    assert shown(datasets.load(groups, rename={"extra": None})) == "0>1T"
    groups["extra_1"] = groups.pop("extra")
    assert shown(datasets.load(groups)) == "0>1T 10>11T"


@pytest.mark.parametrize("name", ["is_last", "is_terminal", "time_outs", "filled"])
def test_a_marker_of_the_wrong_length(name):
    with pytest.raises(ValueError, match=f"`{name}` doesn't fit 4 rows"):
        datasets.load({"obs": [0, 1, 10, 11], "action": [1] * 4, name: [0, 1, 0]}, ends="truncated")


def test_padding_of_episodes_that_run_together():
    with pytest.raises(ValueError, match=r"`filled` pads several episodes\. Pass a dict for each"):
        datasets.load({"obs": range(9), "filled": [1, 1, 0, 1, 1, 1, 1, 1, 0]}, ends="truncated")


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1", "MountainCar-v0"])
def test_gymnasiums_own_autoreset(name):
    gymnasium = pytest.importorskip("gymnasium")
    envs, log = gymnasium.make_vec(name, 1, "sync", max_episode_steps=15), []
    (obs, _), was_done = envs.reset(seed=0), False
    envs.action_space.seed(0)
    for _ in range(200):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        step = {"obs": obs, "next_obs": next_obs, "action": action, "reward": reward}
        step |= {"terminated": terminated, "truncated": truncated}
        log.append(({key: x[0] for key, x in step.items()}, was_done))
        obs, was_done = next_obs, terminated[0] or truncated[0]
    rows, real = [step for step, _ in log], [step for step, is_reset in log if not is_reset]
    with pytest.raises(ValueError, match="`autoreset=True`"):
        datasets.load(rows)
    for steps in (datasets.load(rows, autoreset=True), datasets.load(real)):
        for key in ("obs", "next_obs", "action", "reward", "terminated"):
            np.testing.assert_array_equal(steps[key], [step[key] for step in real])
