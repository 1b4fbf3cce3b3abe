"""Values that rlpyt, Dopamine, garage and a GAIL buffer gave for the same steps."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import KEY, everything, rows

import jaxreplay
from jaxreplay import Episodes, Fields, FrameStack, Index, Sequences, Steps, Transitions


class Reference:
    def __init__(self, name):
        data = json.loads(
            (Path(__file__).parents[1] / "data/reference" / f"{name}.json").read_text()
        )
        self.data, self.config, self.expected = data, data["config"], data["expected"]
        self.stream = {name: np.array(values) for name, values in data["stream"].items()}
        self.steps = {name: self.stream[name] for name in ("id", "action", "reward", "terminated")}
        self.steps["next_obs"] = self.stream["id"] + self.config["num_envs"]
        self.index = Index(self.column("env"), self.column("t"))

    def column(self, name):
        return np.array([entry[name] for entry in self.expected])

    def buffer(self, **options):
        num_envs = self.config["num_envs"]
        options = {"fields": Fields(truncated=None)} | options
        return jaxreplay.Buffer(self.config["capacity"] * num_envs, num_envs=num_envs, **options)

    def transitions(self, **options):
        return Transitions(self.config["n_step"], discount=self.config["discount"], **options)

    def states(self, buffer):
        """The state after each append. They are padded to one length, to compile once."""
        state, start = buffer.init(rows(self.steps, (0, 0))), 0
        width = max(self.data["chunks"])
        for length in self.data["chunks"]:
            steps = rows(self.steps, start + np.minimum(np.arange(width), length - 1))
            mask = np.broadcast_to(np.arange(width)[:, None] < length, steps["id"].shape)
            state, start = buffer.extend(state, steps, mask=mask), start + length
            yield start - 1, state

    def state(self, buffer):
        return list(self.states(buffer))[-1][1]

    def check(self, name, found, where=True):
        """Compares the entries in `where`, but for those that the source itself gets wrong."""
        sound = np.array([name not in entry.get("deviates", ()) for entry in self.expected]) & where
        assert sound.any()
        np.testing.assert_allclose(np.asarray(found)[sound], self.column(name)[sound], 1e-5, 1e-5)


@pytest.mark.parametrize("n", [1, 3, 5])
def test_rlpyt_n_step_returns(n):
    ref = Reference(f"rlpyt_nstep_n{n}")
    buffer = ref.buffer(view=ref.transitions())
    state = ref.state(buffer)
    batch = buffer.get(state, ref.index)
    assert batch.valid.all()
    for theirs, ours in {
        "id": "id",
        "action": "action",
        "return_": "reward",
        "done_n": "terminated",
    }.items():
        ref.check(theirs, batch.data[ours])
    # After a terminal, rlpyt's target lies in a later episode.
    ref.check("target_id", batch.data["next_obs"], where=~ref.column("done_n"))
    np.testing.assert_allclose(batch.discount, 0.9**n * ~ref.column("done_n"), 1e-6)

    pair = buffer.get(state, Index(ref.index.env, ref.index.t - 1), view=Sequences(2))
    ref.check("done", pair.data["terminated"][:, 1])
    for name in ("action", "reward"):
        ref.check(f"prev_{name}", pair.data[name][:, 0] * ~pair.first[:, 1])


@pytest.mark.parametrize("n", [1, 3])
def test_rlpyt_probabilities_and_weights(n):
    ref = Reference(f"rlpyt_prioritized_n{n}")
    sampler = jaxreplay.Prioritized(ref.config["alpha"], eps=0.0, initial=0.0)
    buffer = ref.buffer(view=ref.transitions(), sampler=sampler)
    # rlpyt holds back a few items that are drawable here, which therefore keep mass zero.
    priority = ref.stream["priority"][ref.index.t, ref.index.env]
    state = buffer.update_priorities(ref.state(buffer), ref.index, priority)
    ref.check("probability", buffer.get(state, ref.index).probability)

    batch = everything(buffer, state)
    weights = dict(zip(batch.data["id"].tolist(), batch.weight, strict=True))
    assert sorted(weights) == sorted(ref.column("id"))
    for theirs in ref.data["batches"]:
        ours = np.array([weights[number] for number in theirs["id"]])
        np.testing.assert_allclose(ours / ours.max(), theirs["is_weights"], 1e-4)


@pytest.mark.parametrize("n", [1, 3, 5])
def test_rlpyt_return_priorities(n):
    ref = Reference(f"rlpyt_return_priority_n{n}")
    initial = jaxreplay.ReturnPriority(
        n, discount=0.9, scale=ref.config["alpha"], exponent=ref.config["beta"]
    )
    sampler = jaxreplay.Prioritized(1.0, eps=0.0, initial=initial)
    buffer = ref.buffer(view=Sequences(n + 1), sampler=sampler)
    state = ref.state(buffer)
    batch = buffer.get(state, ref.index)
    assert buffer.num_items(state) == len(ref.expected)
    ref.check("probability", batch.probability)
    ref.check("ids", batch.data["id"][:, :2])


@pytest.mark.parametrize("name", ["rlpyt_frames", "rlpyt_frames_cursor_at_end"])
def test_rlpyt_frame_stacks(name):
    ref = Reference(name)
    obs = ref.stream["obs"].astype(np.uint8)
    ref.steps |= {"obs": obs, "next_obs": np.roll(obs, -1, 0)}
    buffer = ref.buffer(view=ref.transitions(), codecs={"obs": FrameStack(4, episode_length=1)})
    batch = buffer.get(ref.state(buffer), ref.index)
    assert batch.valid.all()
    ref.check("obs", batch.data["obs"])
    ref.check("return_", batch.data["reward"])
    ref.check("target_obs", batch.data["next_obs"], where=~ref.column("done_n"))
    np.testing.assert_array_equal(batch.data["obs"], obs[ref.index.t, ref.index.env])


@pytest.mark.parametrize("name", ["", "_cursor_mod0", "_cursor_mod1", "_prioritized"])
def test_rlpyt_sequences(name):
    ref = Reference(f"rlpyt_sequence{name}")
    n, total = ref.config["n_step"], len(ref.stream["id"])
    ref.steps["memory"] = ref.stream["rnn_state"]
    sampler = jaxreplay.Prioritized() if name == "_prioritized" else jaxreplay.Uniform()
    buffer = ref.buffer(view=Sequences(6 + n, stride=3, start_fields="memory"), sampler=sampler)
    state = ref.state(buffer)
    batch = jax.device_get(buffer.get(state, ref.index))
    # rlpyt can round a start down into a window that crosses the cursor.
    whole = ref.index.t + 6 + n <= total
    np.testing.assert_array_equal(batch.valid, whole)

    ref.check("all_ids", batch.data["id"], whole)
    ref.check("init_rnn_state", batch.start["memory"], whole)
    done = batch.data["terminated"]
    ref.check("done", done[:, :6], whole)
    returns = jaxreplay.n_step_returns(
        batch.data["reward"], done, np.zeros_like(done), n_step=n, discount=0.9, axis=1
    )
    ref.check("return_", returns[:, :6], whole)
    earlier = buffer.get(state, Index(ref.index.env, ref.index.t - 1), view=Sequences(6 + n))
    ref.check("prev_actions", earlier.data["action"], whole & earlier.valid)


@pytest.mark.parametrize("codecs", [None, {"obs": FrameStack(4, episode_length=1)}])
@pytest.mark.parametrize("n", [1, 3])
def test_dopamine_transitions(n, codecs):
    ref = Reference(f"dopamine_n{n}")
    frames, ends = ref.stream["obs"][:, 0].astype(np.uint8), ref.stream["terminated"][:, 0]
    blank, obs, next_obs = np.zeros_like(frames[0]), [], []
    seen = [blank] * 3
    for frame, following, end in zip(frames, np.roll(frames, -1, 0), ends, strict=True):
        seen = [*seen[-3:], frame]
        obs.append([seen])
        next_obs.append([[*seen[1:], blank if end else following]])
        seen = [blank] * 3 if end else seen
    ref.steps |= {"obs": np.array(obs), "next_obs": np.array(next_obs)}

    buffer = ref.buffer(view=ref.transitions(next_fields=("action", "reward")), codecs=codecs)
    batch = buffer.get(ref.state(buffer), ref.index)
    assert batch.valid.all()
    names = {"state": "obs", "next_state": "next_obs", "terminal": "terminated"}
    for theirs in ("id", "state", "action", "reward", "next_state", "terminal"):
        ref.check(theirs, batch.data[names.get(theirs, theirs)])
    ref.check("next_action", batch.next["action"])
    ref.check("next_reward", batch.next["reward"])
    np.testing.assert_array_equal(batch.has_next, ~ref.column("terminal"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("has_next_obs", [False, True])
@pytest.mark.parametrize("n", [3, 1])
def test_dopamine_stacks_from_single_frames(n, has_next_obs):
    ref = Reference(f"dopamine_n{n}")
    frames, ends = ref.stream["obs"].astype(np.uint8), ref.stream["terminated"]
    ref.steps |= {"obs": frames, "next_obs": np.roll(frames, -1, 0) * ~ends[..., None, None]}
    if not has_next_obs:
        del ref.steps["next_obs"]
    fields = Fields(truncated=None, next_obs="next_obs" if has_next_obs else None)
    buffer = ref.buffer(view=ref.transitions(history=4), fields=fields)
    batch = buffer.get(ref.state(buffer), ref.index)
    assert batch.valid.all()
    ref.check("state", batch.data["obs"])
    ref.check("next_state", batch.data["next_obs"] if has_next_obs else batch.next["obs"])
    ref.check("reward", batch.data["reward"])


@pytest.mark.parametrize("name", ["garage_paths", "garage_paths_exact_end", "garage_paths_2019"])
def test_garage_paths(name):
    ref = Reference(name)
    # The 2019 version evicts too much, so it is held to the later one's values for its stream.
    expected = Reference("garage_paths").expected if "2019" in name else ref.expected
    lengths = np.array(ref.data["chunks"])
    starts = np.cumsum(lengths) - lengths
    ref.steps["terminated"] = np.isin(np.arange(lengths.sum()), starts + lengths - 1)[:, None]
    buffer = ref.buffer(view=Episodes(int(lengths.max())))
    for entry, (_, state) in zip(expected, ref.states(buffer), strict=True):
        batch = everything(buffer, state)
        paths = [ids[mask].tolist() for ids, mask in zip(batch.data["id"], batch.mask, strict=True)]
        assert paths == [
            list(range(starts[i] + 1, starts[i] + lengths[i] + 1))
            for i in sorted(entry["whole_paths"])
        ]
        steps = buffer.sample(state, KEY, buffer.capacity, replace=False, view=Steps())
        assert sorted(np.asarray(steps.data["id"])[steps.valid]) == sorted(entry["transition_ids"])


def test_gail_demonstrations_come_back_newest_first_and_scaled():
    ref = Reference("gail_demonstrations")
    episode = ref.stream["episode"]
    ref.steps = {
        "id": ref.stream["id"],
        "ims": ref.stream["ims"].astype(np.uint8),
        "truncated": episode != np.roll(episode, -1, 0),
    }
    scale = jaxreplay.Codec(lambda x: x, lambda x: (x + 0.5) / 256)
    codecs = {"ims": (FrameStack(4, newest_first=True, episode_length=2), scale)}
    buffer = ref.buffer(codecs=codecs, fields=Fields(terminated=None))
    state = ref.state(buffer)
    ref.check("ims", buffer.get(state, ref.index).data["ims"])
    assert buffer.stats(state)["unshared_steps"] == 0


def test_gail_returns_of_the_latest_episodes():
    ref = Reference("gail_episode_returns")
    buffer = ref.buffer()
    states = dict(ref.states(buffer))
    ends, rewards = ref.stream["terminated"][:, 0], ref.stream["reward"][:, 0]
    for entry in (entry for entry in ref.expected if entry["returns"] is not None):
        returns = entry["returns"]
        if "deviates" in entry:  # It misses an episode that begins at the oldest stored step.
            first = entry["oldest_id"] - 1
            returns = [rewards[first : first + np.argmax(ends[first:]) + 1].sum(), *returns]
        found = buffer.episode_stats(states[entry["t"]], entry["num_timesteps"])
        assert found["count"] == len(returns)
        for name in ("mean", "std", "min", "max"):
            expected = getattr(np, name)(returns) if returns else np.nan
            np.testing.assert_allclose(found[f"return_{name}"], expected, 1e-5, 1e-5)
