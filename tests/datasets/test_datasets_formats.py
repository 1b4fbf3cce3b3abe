"""Data as each library writes it: random episodes, and small cases worked out by hand."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
    shown,
    torchrl,
    true_steps,
    with_next,
)

import jaxreplay
from jaxreplay import datasets
from jaxreplay._src.datasets.loader.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(path, columns, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
            file.attrs.update(attributes)
    return path


def pieces(items, rng):
    """Cuts a list at random."""
    cuts = sorted({0, len(items), *rng.integers(1, len(items), 3).tolist()})
    return [items[start:stop] for start, stop in itertools.pairwise(cuts)]


def rows_of(table):
    return [
        {name: [x[i]] for name, x in table.items()} for i in range(len(next(iter(table.values()))))
    ]


def interleaved(tables, rng):
    """The rows of three envs, each of which takes the next episode when it has finished one."""
    waiting, running, rows = [rows_of(table) for table in tables], [], []
    while waiting or running:
        if waiting and (len(running) < 3):
            running.append(waiting.pop(0))
            episode = running[-1]
        else:
            episode = running[rng.integers(len(running))]
        rows.append(episode.pop(0))
        running = [each for each in running if each]
    return rows


def in_files(write, suffix):
    """A writer for a format whose files hold whole episodes. `write` takes some of them."""

    def writer(episodes, folder, rng):
        for number, some in enumerate(pieces(episodes, rng)):
            save(folder / f"part_{number}{suffix}", write(some))

    return writer


def in_turn(write, suffix):
    return in_files(lambda some: joined([write(e) for e in some]), suffix)


def in_groups(write, prefix):
    def groups(some):
        return {f"{prefix}{i}/{k}": x for i, e in enumerate(some) for k, x in write(e).items()}

    return in_files(groups, ".h5")


def across_files(write, id_name, suffix):
    def writer(episodes, folder, rng):
        ids = rng.permutation(1000)
        tables = [write(e) | {id_name: [ids[i]] * len(e)} for i, e in enumerate(episodes)]
        for number, rows in enumerate(pieces(interleaved(tables, rng), rng)):
            save(folder / f"1_{number:06}{suffix}", joined(rows))

    return writer


def offline(e):
    return {"observations": e.obs[:-1], "actions": e.action, "rewards": e.reward}


def held(e, value):
    """A flag that is `value` on the last two steps."""
    return [value and t >= len(e) - 2 for t in range(len(e))]


def d4rl(e):
    return offline(e) | {
        "terminals": e.at_end(e.terminated),
        "timeouts": e.at_end(not e.terminated),
    }


def d3rlpy_1(e):
    return offline(e) | {"terminals": held(e, e.terminated), "episode_terminals": e.at_end(True)}


def d3rlpy_2(some):
    tables = [offline(e) | {"terminated": e.terminated} for e in some]
    columns = {f"{name}_{i}": x for i, table in enumerate(tables) for name, x in table.items()}
    return columns | {"num_episodes": len(some), "version": "2.1", "columns": list(tables[0])}


def ogbench_raw(e):
    rows = {"observations": e.obs, "actions": [*e.action, 1], "rewards": [*e.reward, -1.0]}
    return rows | {"terminals": e.at_end(True, 1)}


def ogbench_task(e):
    solved = [action == 1 for action in e.action[:-1]] + [e.terminated]
    ends = {"terminals": e.at_end(True), "masks": inverted(solved)}
    return offline(e) | {"next_observations": e.obs[1:]} | ends


def robomimic(e):
    return with_next(e) | {"states": e.obs[:-1], "dones": held(e, True)}


def maniskill(e):
    rows = {"obs": e.obs, "env_states/actors/cube": e.obs, "actions": e.action, "rewards": e.reward}
    return rows | {"terminated": held(e, e.terminated), "truncated": held(e, not e.terminated)}


def lerobot(version):
    def writer(episodes, folder, rng):
        tables = [
            {"observation.state": e.obs[:-1], "action": e.action, "next.reward": e.reward}
            | {"episode_index": [i] * len(e), "frame_index": list(range(len(e)))}
            | {"next.done": held(e, True), "next.success": e.at_end(e.terminated)}
            for i, e in enumerate(episodes)
        ]
        files = pieces(tables, rng) if version == 3 else [[table] for table in tables]
        for i, some in enumerate(files):
            name = f"file-{i % 2:03}" if version == 3 else f"episode_{i:06}"
            save(folder / f"data/chunk-{i // 2:03}/{name}.parquet", joined(some))
        save(folder / "meta/episodes/chunk-000/file-000.parquet", {"episode_index": [0]})
        (folder / "meta/info.json").write_text("{}")

    return writer


def rlds_with_junk(e):
    table = rlds(e) | {"reward": [*e.reward, 9.0]}
    return {f"steps/{name}": x for name, x in table.items()}


def dreamer(episodes, folder, rng):
    for i, e in enumerate(episodes):
        table = drq(e) | {"is_first": first(e, 1), "is_terminal": e.at_end(e.terminated, 1)}
        table["image"] = table.pop("observation")
        save(folder / f"20240101T0000{i:02}-{rng.integers(10**6)}-{len(e) + 1}.npz", table)


def drq_v2(episodes, folder, rng):
    for i, e in enumerate(episodes):
        save(folder / f"20240101T000000_{i}_{len(e)}.npz", drq(e))


def dreamerv3(episodes, folder, rng):
    """Two envs, whose chunks alternate in time. Each has an unwritten row after its length."""
    for env, some in enumerate((episodes[:5], episodes[5:])):
        tables = [
            {"image": e.obs, "action": [*e.action, 0], "reward": [0.0, *e.reward]}
            | {name: rlds(e)[name] for name in ("is_first", "is_last", "is_terminal")}
            for e in some
        ]
        for i, rows in enumerate(pieces(rows_of(joined(tables)), rng)):
            name = f"20240101T00000{i}F00000{env}-e{env}c{i}-e{env}c{i + 1}-{len(rows)}.npz"
            save(folder / name, joined([*rows, rows[0]]))


def rllib(e):
    return plain(e) | {"new_obs": e.obs[1:], "dones": e.at_end(True), "greedy": first(e)}


def tianshou_rows(episodes):
    flags = [
        {"terminated": e.at_end(e.terminated), "truncated": e.at_end(not e.terminated)}
        | {"obs": e.obs[:-1], "obs_next": e.obs[1:], "act": e.action, "rew": e.reward}
        | {"done": e.at_end(True)}
        for e in episodes
    ]
    return {f"_meta/{name}": np.array(x) for name, x in joined(flags).items()}


def tianshou(episodes, folder, rng):
    """A full ring that has wrapped, and then one that is partly unwritten."""
    for number, some in enumerate((episodes[:5], episodes[5:])):
        rows, size = tianshou_rows(some), sum(map(len, some))
        cursor = size if number else rng.integers(size)
        ring = {key: np.roll(x, cursor) for key, x in rows.items()}
        ring = {key: np.append(x, np.zeros(3 * number, x.dtype)) for key, x in ring.items()}
        ring |= {"last_index": [(cursor - 1) % size], "_indices": np.arange(size + 3 * number)}
        save(folder / f"buffer_{number}.hdf5", ring, _size=size, _insertion_idx=cursor)


def tianshou_vector(episodes, folder, rng):
    rings = [tianshou_rows(some) for some in (episodes[:5], episodes[5:])]
    sizes = [len(ring["_meta/obs"]) for ring in rings]
    cursor = rng.integers(1, sizes[1])
    columns = {
        key: np.concatenate([x, x[:2], np.roll(rings[1][key], cursor)])
        for key, x in rings[0].items()
    }
    columns |= {"_offset": [0, sizes[0] + 2], "_lengths": sizes, "buffers": np.zeros(99, "i1")}
    columns["last_index"] = [sizes[0] - 1, sizes[0] + 1 + cursor]
    save(folder / "buffer.hdf5", columns, _size=0, _insertion_idx=0)


def imitation_npz(some):
    table = joined([{"obs": e.obs, "acts": e.action, "rews": e.reward} for e in some])
    table["infos"] = np.array([{}] * len(table["acts"]))
    return table | {"terminal": [True] * len(some), "indices": np.cumsum([*map(len, some)])[:-1]}


def imitation_rows(some):
    rows = [{"obs": [e.obs], "acts": [e.action], "rews": [e.reward]} for e in some]
    return joined(rows) | {"infos": [["{}"] * len(e) for e in some], "terminal": [True] * len(some)}


def stable_baselines(some):
    table = joined([plain(e) | {"episode_starts": first(e)} for e in some])
    return table | {"episode_returns": [sum(e.reward) for e in some]}


BY_LIMIT = {"time_limit": LIMIT}
# The writer, the other arguments, whether final observations are kept, and if there's a signature.
WRITERS = {
    "d4rl": (in_turn(d4rl, ".hdf5"), {}, False, True),
    "d3rlpy 1": (in_turn(d3rlpy_1, ".h5"), {}, False, True),
    "d3rlpy 2": (in_files(d3rlpy_2, ".h5"), {}, False, True),
    "ogbench raw": (in_turn(ogbench_raw, ".npz"), BY_LIMIT, True, False),
    "ogbench task": (in_turn(ogbench_task, ".npz"), {}, True, True),
    "robomimic": (in_groups(robomimic, "data/demo_"), BY_LIMIT, True, True),
    "maniskill": (in_groups(maniskill, "traj_"), {}, True, True),
    "lerobot 2": (lerobot(2), BY_LIMIT, False, True),
    "lerobot 3": (lerobot(3), BY_LIMIT, False, True),
    "rlds": (in_groups(rlds_with_junk, "episode_"), {}, True, False),
    "dreamerv3": (dreamerv3, {}, True, True),
    "dreamer": (dreamer, {}, True, False),
    "dreamer DrQ-v2": (drq_v2, {}, True, False),
    "torchrl": (across_files(torchrl, "collector/traj_ids", ".h5"), {}, True, True),
    "rllib": (across_files(rllib, "eps_id", ".parquet"), BY_LIMIT, True, True),
    "tianshou": (tianshou, {}, True, True),
    "tianshou vector": (tianshou_vector, {}, True, True),
    "imitation npz": (in_files(imitation_npz, ".npz"), BY_LIMIT, True, True),
    "imitation rows": (in_files(imitation_rows, ".parquet"), BY_LIMIT, True, True),
    "stable-baselines": (in_files(stable_baselines, ".npz"), BY_LIMIT, False, True),
}


def flat(steps):
    return {
        name: x["state"] if "obs" in name and isinstance(x, dict) else x
        for name, x in steps.items()
    }


def test_every_format_has_a_writer():
    assert {name.split()[0] for name in WRITERS} == set(FORMATS)


@pytest.mark.parametrize("name", WRITERS)
def test_random_episodes_come_back(tmp_path, name):
    write, options, has_final_obs, has_signature = WRITERS[name]
    for seed in range(6):
        episodes, folder = random_episodes(seed), tmp_path / str(seed)
        write(episodes, folder, np.random.default_rng(seed))
        expected, format = true_steps(episodes, has_final_obs), name.split()[0]
        assert as_rows(flat(datasets.load(folder, format=format, **options))) == expected, seed
        steps = datasets.load(folder, format=format, next_obs=False, **options)
        assert "next_obs" not in steps
        assert steps["action"].tolist() == [action for e in episodes for action in e.action]
        assert (steps["terminated"] ^ steps["truncated"]).sum() == len(episodes)
        if has_signature:
            assert as_rows(flat(datasets.load(folder, **options))) == expected, seed
        else:
            with pytest.raises(ValueError, match=r"format|lagged"):
                datasets.load(folder, **options)


@pytest.mark.parametrize("name", WRITERS)
def test_a_stream_gives_only_real_steps(tmp_path, name):
    write, options, has_final_obs, _ = WRITERS[name]
    write(episodes := random_episodes(0), tmp_path, np.random.default_rng(0))
    stream = datasets.stream(tmp_path, progress=False, format=name.split()[0], **options)
    if name == "rllib":
        with pytest.raises(ValueError, match=r"Pass `time_limit` to `datasets\.load`"):
            next(stream)
        return
    shards, real = [as_rows(flat(steps)) for steps in stream], true_steps(episodes, has_final_obs)
    rows = [row for shard in shards for row in shard]
    assert {row[:5] for row in rows} <= {row[:5] for row in real}
    assert len(rows) >= len(real) - len(shards) * (name == "dreamerv3")
    for row, after in itertools.pairwise(rows):
        assert row[1] == after[0] or row[4] or row[5]


def test_d3rlpy_keeps_the_last_step_and_its_reward():
    data = {"obs": [0, 1, 2], "rewards": [0, 0, 1], "terminals": [0, 1, 1]}
    steps = datasets.load(data | {"episode_terminals": [0, 0, 1]})
    assert (shown(steps), steps["reward"].tolist()) == ("0>1 1>2 2>2T", [0, 0, 1])


def test_episode_terminals_that_mark_only_time_limits_are_not_d3rlpys():
    data = {"obs": [0, 1, 10, 11, 12], "terminals": [0, 1, 0, 0, 0]}
    steps = datasets.load(data | {"episode_terminals": [0, 0, 0, 0, 1]})
    assert shown(steps) == "0>1 1>1T 10>11 11>12X"


def test_maniskills_flags_stay_set():
    demo = {"obs": range(5), "actions": [5, 6, 7, 8], "terminated": [0, 0, 0, 1]}
    steps = datasets.load({"traj_0": demo | {"truncated": [0, 1, 1, 1]}})
    assert (shown(steps), steps["action"].tolist()) == ("0>1 1>2 2>3 3>4TX", [5, 6, 7, 8])


def test_d4rl_keeps_each_step_at_the_goal():
    data = {"observations": range(5), "terminals": [0, 1, 1, 1, 0], "timeouts": [0, 0, 0, 0, 1]}
    assert shown(datasets.load(data)) == "0>1 1>1T 2>2T 3>3T"


@pytest.mark.parametrize("more", [{}, {"next/observation": [1, 11, 2, 12, 3, 13]}])
def test_torchrls_envs_alternate(more):
    data = {"observation": [0, 10, 1, 11, 2, 12], "traj_id": [0, 1] * 3, "done": [1, 1, 0, 0, 0, 0]}
    steps = datasets.load(
        data | more | {"next/terminated": [0] * 4 + [1] * 2, "next/done": [0] * 4 + [1] * 2}
    )
    assert shown(steps) == (
        "0>1 1>2 2>3T 10>11 11>12 12>13T" if more else "0>1 1>2 2>2T 10>11 11>12 12>12T"
    )


def test_torchrls_padding():
    data = {"observation": [5, 0, 0], "next": {"observation": [0, 0, 0], "done": [0, 0, 0]}}
    assert shown(datasets.load(data | {"collector/mask": [1, 0, 0]})) == "5>0X"


def test_an_id_that_each_file_uses_keeps_the_files_order():
    files = [
        {"obs": [a, a + 5], "new_obs": [a + 1, a + 6], "eps_id": [0, 1], "dones": [1, 1]}
        for a in (0, 10)
    ]
    assert shown(datasets.load(files, ends="terminated")) == "0>1T 5>6T 10>11T 15>16T"


def test_rllibs_time_limit_counts_across_files():
    shard = {"obs": [0, 1], "new_obs": [1, 2], "eps_id": [7, 7], "dones": [0, 0]}
    shards = [shard, shard | {"obs": [2, 3], "new_obs": [3, 4], "dones": [0, 1]}]
    assert shown(datasets.load(shards, time_limit=4)) == "0>1 1>2 2>3 3>4X"


def test_dreamerv3s_chunks_follow_their_names(tmp_path):
    log = {"image": [0, 1, 2, 3, 10, 11, 12], "reward": [0, 1, 2, 4, 0, 8, 16]}
    log |= {"is_first": [1, 0, 0, 0, 1, 0, 0], "is_last": [0, 0, 0, 1, 0, 0, 1]}
    log |= {"is_terminal": log["is_last"], "vector": log["image"], "dyn/deter": log["image"]}
    for name, rows in {"zz-0-2": np.s_[:2], "zz-aa-3": np.s_[:3], "aa-0-4": np.s_[3:]}.items():
        save(tmp_path / f"20240101T000000-{name}.npz", {key: x[rows] for key, x in log.items()})
    steps = datasets.load(tmp_path)
    assert steps["reward"].tolist() == [1, 2, 4, 8, 16]
    assert steps["terminated"].tolist() == [False, False, True, False, True]
    assert steps["next_obs"]["vector"].tolist() == [1, 2, 3, 11, 12]
    assert steps["dyn"]["deter"].tolist() == [0, 1, 2, 10, 11]


def test_memory_maze_has_no_flags(tmp_path):
    log = {"image": [0, 1, 2, 3], "action": [0, 7, 8, 9], "reward": [0, 1, 2, 4]}
    steps = datasets.load(save(tmp_path / "maze.npz", log), format="dreamer")
    assert (shown(steps), steps["action"].tolist()) == ("0>1 1>2 2>3X", [7, 8, 9])


@pytest.mark.parametrize(
    ("obs", "attributes", "expected"),
    [
        ([0, 1, 2, 0, 0, 0], {"_size": 3}, "0>1 1>2 2>3X"),
        ([4, 5, 0, 1, 2, 3], {"_size": 6, "_index": 2}, "0>1 1>2 2>3 3>4 4>5 5>6X"),
    ],
)
def test_tianshous_ring(tmp_path, obs, attributes, expected):
    ring = {"_meta/obs": obs, "_meta/obs_next": np.add(obs, 1), "_meta/done": [0] * 6}
    assert shown(datasets.load(save(tmp_path / "ring.h5", ring, **attributes))) == expected
    for wrong in ({}, {"_size": 7}):
        with pytest.raises(ValueError, match="`_size` is missing or too large"):
            datasets.load(save(tmp_path / "ring.h5", ring, **wrong))


def test_an_episode_whose_start_was_overwritten_may_have_hit_the_limit(tmp_path):
    ring = {"_meta/obs": [11, 2, 10], "_meta/obs_next": [12, 3, 11], "_meta/done": [1, 1, 0]}
    path = save(tmp_path / "ring.h5", ring, _size=3, _index=1)
    assert shown(datasets.load(path, time_limit=3)) == "2>3X 10>11 11>12T"


def test_ogbenchs_masks_serve_as_discounts():
    data = {
        "observations": [0, 1, 2, 10],
        "next_observations": [1, 2, 3, 11],
        "rewards": [-1, 0, -1, -1],
    }
    steps = datasets.load(data | {"terminals": [0, 0, 1, 1], "masks": [1.0, 0, 1, 1]})
    assert shown(steps) == "0>1 1>2 2>3X 10>11X"
    view, fields = jaxreplay.Transitions(discount=0.5), jaxreplay.Fields(discount="masks")
    buffer = jaxreplay.Buffer(4, view=view, fields=fields)
    state = buffer.extend(buffer.init({name: x[0] for name, x in steps.items()}), steps)
    batch = buffer.get(state, jaxreplay.Index(env=0, t=[0, 1, 2, 3]))
    assert batch.discount.tolist() == [0.5, 0, 0.5, 0.5]


DEMOS = {"observation.state": np.arange(30), "episode_index": np.arange(30) // 10}


def test_lerobot_for_behaviour_cloning():
    assert len(datasets.load(DEMOS)["terminated"]) == 27
    steps = datasets.load(DEMOS, next_obs=False)
    assert steps["obs"]["state"].tolist() == list(range(30))
    assert np.flatnonzero(steps["truncated"]).tolist() == [9, 19, 29]


def test_lerobots_only_rewards_are_not_dropped():
    demos = DEMOS | {"next.reward": np.arange(30) % 10 == 9}
    with pytest.raises(ValueError, match="pass `ends='terminated'`"):
        datasets.load(demos)
    assert datasets.load(demos, ends="terminated")["reward"].sum() == 3


def test_rlds_whose_only_reward_is_on_the_last_row():
    data = {"observation": [0, 1, 2], "action": [7, 8, 9], "reward": [0, 0, 1]}
    data |= {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]}
    with pytest.raises(ValueError, match=r"only in last rows.*`rename=\{'is_last': 'done'\}`"):
        datasets.load(data, format="rlds")
    steps = datasets.load(data, format="rlds", rename={"is_last": "done"})
    assert (shown(steps), steps["reward"].tolist()) == ("0>1 1>2 2>2T", [0, 0, 1])


def test_lerobots_frames_must_be_in_order():
    frames = np.tile([0, 2, 1, *range(3, 10)], 3)
    with pytest.raises(ValueError, match="`frame_index` skips"):
        datasets.load(DEMOS | {"frame_index": frames})


def test_a_format_that_dreamerv3s_rows_contradict():
    rows = {"image": [0, 1, 2, 3], "action": [7, 8, 9, 0], "reward": [0, 1, 2, 4]}
    rows |= {"is_first": [1, 0, 0, 0], "is_last": [0, 0, 0, 1], "is_terminal": [0, 0, 0, 1]}
    with pytest.raises(ValueError, match="`format='dreamerv3'`"):
        datasets.load(rows, format="dreamer")
    assert datasets.load(rows, format="dreamerv3")["action"].tolist() == [7, 8, 9]
    halves = [{key: x[half] for key, x in rows.items()} for half in (np.s_[:2], np.s_[2:])]
    with pytest.raises(ValueError, match="episode 1 begins mid-episode"):
        datasets.load(halves, format="dreamerv3")


def test_data_that_only_has_a_formats_names():
    group = {"obs": [0, 1, 10, 11, 12], "actions": [1] * 4, "terminated": [0, 1, 0, 0]}
    steps = datasets.load({"traj_0": group | {"truncated": [0] * 4}})
    assert shown(steps) == "0>1 1>1T 10>11 11>12X"
    runs = [{"obs": [a, a + 1], "traj_id": [0, 0], "next/terminated": [0, 0]} for a in (0, 10)]
    runs = [run | {"next/done": [0, 0]} for run in runs]
    assert shown(datasets.load(runs, rename={"traj_id": None})) == "0>1X 10>11X"


def test_a_shard_without_rows(tmp_path):
    table = pa.table({"obs": [[0.0]], "new_obs": [[1.0]], "eps_id": [7], "dones": [True]})
    for number in range(2):
        pq.write_table(table.slice(0, number), tmp_path / f"{number}.parquet")
    assert datasets.load(tmp_path, ends="terminated")["next_obs"].tolist() == [[1]]


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"dones": [0, 0], "episode": [7, 7]}, {"time_limit": 4}),
        ({"dones": [0, 1]}, {"ends": "terminated", "autoreset": True}),
    ],
)
def test_a_stream_refuses_files_that_depend_on_each_other(tmp_path, more, options):
    for number in range(2):
        save(tmp_path / f"{number}.npz", {"obs": [2 * number, 2 * number + 1]} | more)
    with pytest.raises(ValueError, match=r"0\.npz.*`datasets\.load`"):
        next(datasets.stream(tmp_path, progress=False, **options))


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(
        ValueError, match=r"`format` must be None or 'd4rl' or .*'stable-baselines'"
    ):
        datasets.load(DEMOS, format="LeRobot")
