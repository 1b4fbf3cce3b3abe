"""Random episodes, in the layouts that need no `format`, come back as the same steps."""

import itertools

import h5py
import numpy as np
import pytest
from logged_episodes import (
    LIMIT,
    as_rows,
    drq,
    first,
    inverted,
    joined,
    plain,
    random_episodes,
    rlds,
    torchrl,
    true_steps,
    with_final_row,
    with_next,
)

from jaxreplay import datasets


def gym_infos(e):
    infos = [{} for _ in e.action]
    infos[-1] = {} if e.terminated else {"TimeLimit.truncated": True}
    return with_next(e) | {"dones": e.at_end(True), "infos": infos}


BY_LIMIT, LAGGED = {"time_limit": LIMIT}, {"lagged": ("action", "reward")}
# How one episode is written, the arguments for `load`, and whether final observations are kept.
EPISODE_LAYOUTS = {
    "d4rl": (
        lambda e: (
            plain(e) | {"terminals": e.at_end(e.terminated), "timeouts": e.at_end(not e.terminated)}
        ),
        {},
        False,
    ),
    "done, false at limits": (
        lambda e: plain(e) | {"dones": e.at_end(e.terminated)},
        BY_LIMIT,
        False,
    ),
    "done, false at limits, next_obs": (
        lambda e: with_next(e) | {"dones": e.at_end(e.terminated)},
        BY_LIMIT,
        True,
    ),
    "d3rlpy": (
        lambda e: (
            plain(e) | {"terminals": e.at_end(e.terminated), "episode_terminals": e.at_end(True)}
        ),
        {},
        False,
    ),
    "jaxrl": (
        lambda e: (
            with_next(e)
            | {"masks": inverted(e.at_end(e.terminated)), "dones_float": e.at_end(True)}
        ),
        {},
        True,
    ),
    "ogbench": (
        lambda e: (
            with_next(e) | {"terminals": e.at_end(True), "masks": inverted(e.at_end(e.terminated))}
        ),
        {},
        True,
    ),
    "ogbench, compact": (
        lambda e: (
            with_final_row(e)
            | {"terminals": [*e.at_end(True), True], "valids": inverted(e.at_end(True, 1))}
            | {"masks": inverted([*e.at_end(e.terminated), e.terminated])}
        ),
        {},
        True,
    ),
    "short flags": (
        lambda e: plain(e) | {"terms": e.at_end(e.terminated), "truncs": e.at_end(len(e) == LIMIT)},
        {},
        False,
    ),
    "isaac gym": (
        lambda e: with_next(e) | {"dones": e.at_end(True), "time_outs": e.at_end(not e.terminated)},
        {},
        True,
    ),
    "gym infos": (gym_infos, {}, True),
    "torchrl": (torchrl, {}, True),
    "rlds": (rlds, {}, True),
    "dreamer": (lambda e: rlds(e) | {"reward": [0.0, *e.reward]}, {"lagged": "reward"}, True),
    "drq with is_first": (lambda e: drq(e) | {"is_first": first(e, 1)}, LAGGED, True),
    "lagged, no marks at limits": (drq, LAGGED | BY_LIMIT, True),
    "is_last alone": (lambda e: with_final_row(e) | {"is_last": e.at_end(True, 1)}, BY_LIMIT, True),
    "starts and terminals": (
        lambda e: plain(e) | {"episode_starts": first(e), "terminals": e.at_end(e.terminated)},
        {},
        False,
    ),
}
# These only make sense when each episode is stored apart.
APART_LAYOUTS = {
    "drq": (drq, LAGGED, True),
    "robomimic": (lambda e: with_next(e) | {"dones": e.at_end(True)}, BY_LIMIT, True),
    "no flags": (plain, BY_LIMIT, False),
    "scalar flag": (lambda e: plain(e) | {"obs": e.obs, "terminal": e.terminated}, {}, True),
    "only obs is longer": (
        lambda e: plain(e) | {"obs": e.obs, "reward": [0.0, *e.reward]},
        BY_LIMIT | {"lagged": ["reward"]},
        True,
    ),
}


def as_list(tables, _):
    return tables


def as_folder(tables, directory):
    for number, table in enumerate(tables):
        np.savez(directory / f"episode_{number}.npz", **table)
    return directory


def as_groups(tables, directory):
    with h5py.File(directory / "demos.hdf5", "w") as file:
        for number, table in enumerate(tables):
            file.create_group(f"data/demo_{number}").update(table)
        file["mask/train"] = [b"demo_0"]
    return directory / "demos.hdf5"


def as_suffixes(tables, _):
    arrays = {f"{name}_{i}": x for i, table in enumerate(tables) for name, x in table.items()}
    return arrays | {"num_episodes": len(tables), "version": "2.1"}


pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("layout", EPISODE_LAYOUTS)
def test_episodes_in_one_table(layout):
    write, options, has_final_obs = EPISODE_LAYOUTS[layout]
    for seed in range(20):
        episodes = random_episodes(seed)
        steps = datasets.load(joined([write(e) for e in episodes]), **options)
        assert as_rows(steps) == true_steps(episodes, has_final_obs), seed


@pytest.mark.parametrize("layout", EPISODE_LAYOUTS | APART_LAYOUTS)
def test_episodes_in_a_list(layout):
    write, options, has_final_obs = (EPISODE_LAYOUTS | APART_LAYOUTS)[layout]
    for seed in range(5):
        episodes = random_episodes(seed)
        steps = datasets.load([write(e) for e in episodes], **options)
        assert as_rows(steps) == true_steps(episodes, has_final_obs), seed


@pytest.mark.parametrize("store", [as_folder, as_groups, as_suffixes])
@pytest.mark.parametrize("layout", [*APART_LAYOUTS, "rlds"])
def test_episodes_stored_apart_load_in_numeric_order(tmp_path, layout, store):
    write, options, has_final_obs = (EPISODE_LAYOUTS | APART_LAYOUTS)[layout]
    episodes = random_episodes(0)
    steps = datasets.load(store([write(e) for e in episodes], tmp_path), **options)
    assert as_rows(steps) == true_steps(episodes, has_final_obs)


OFFSETS = {
    "indices": lambda n: np.cumsum(n)[:-1],
    "episode_ends": np.cumsum,
    "meta/episode_ends": np.cumsum,
    "episode_end": lambda n: np.cumsum(n) - 1,
    "episode_starts": lambda n: np.cumsum(n) - n,
    "episode_lengths": np.array,
    "collector/traj_ids": lambda n: np.repeat(np.arange(len(n)), n),
}


@pytest.mark.parametrize("has_final_obs", [False, True])
@pytest.mark.parametrize("marker", OFFSETS)
def test_offsets_and_a_flag_for_each_episode(marker, has_final_obs):
    for seed in range(10):
        episodes = random_episodes(seed)
        data = joined([plain(e) | ({"obs": e.obs} if has_final_obs else {}) for e in episodes])
        data[marker] = OFFSETS[marker]([len(e) for e in episodes])
        expected = true_steps(episodes, has_final_obs)
        assert as_rows(datasets.load(data | {"terminal": [e.terminated for e in episodes]})) == (
            expected
        )
        # Old Gym's `done` is true at time limits too, and imitation saves it as `terminal`.
        steps = datasets.load(data | {"terminal": [True] * len(episodes)}, **BY_LIMIT)
        assert as_rows(steps) == expected


def test_files_of_several_episodes_keep_their_own_offsets(tmp_path):
    episodes = random_episodes(1)
    tables = [
        joined([plain(e) for e in some]) | {"episode_lengths": [len(e) for e in some]}
        for some in (episodes[:5], episodes[5:6], episodes[6:])
    ]
    steps = datasets.load(as_folder(tables, tmp_path), **BY_LIMIT)
    assert as_rows(steps) == true_steps(episodes, False)


@pytest.mark.parametrize("layout", ["d4rl", "rlds", "dreamer", "torchrl", "ogbench"])
def test_a_log_cut_anywhere_gives_only_real_steps(layout):
    write, options, has_final_obs = EPISODE_LAYOUTS[layout]
    episodes = random_episodes(2)
    table, real = joined([write(e) for e in episodes]), true_steps(episodes, has_final_obs)
    for cut in range(1, len(table["action"])):
        pieces = [{k: v[rows] for k, v in table.items()} for rows in (np.s_[:cut], np.s_[cut:])]
        rows = as_rows(datasets.load(pieces, **options))
        assert {row[:5] for row in rows} <= {row[:5] for row in real}, cut
        assert len(rows) >= len(real) - 1
        for row, after in itertools.pairwise(rows):
            assert row[1] == after[0] or row[4] or row[5], cut


@pytest.mark.parametrize("layout", APART_LAYOUTS)
def test_a_folder_streams_file_by_file(tmp_path, layout):
    write, options, has_final_obs = APART_LAYOUTS[layout]
    episodes = random_episodes(3)
    folder = as_folder([write(e) for e in episodes], tmp_path)
    shards = datasets.stream(folder, progress=False, **options)
    assert [as_rows(shard) for shard in shards] == [
        true_steps([e], has_final_obs) for e in episodes
    ]
    with pytest.raises(TypeError, match="neither `stream` nor `load`, which takes format, rename"):
        datasets.stream(folder, stack_size=4)
