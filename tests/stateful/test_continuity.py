"""`check_steps` refuses steps that don't follow each other, and no others."""

import pickle

import ale_py
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from helpers import everything, filled, needs_meshes, rows, stack, step

from jaxreplay import (
    Buffer,
    Cast,
    Episodes,
    Fields,
    FrameStack,
    Mixture,
    Sequences,
    Sharded,
    SharedNext,
    Stateful,
    Transitions,
)

gymnasium.register_envs(ale_py)

GAP = r"`obs` is not the `next_obs` of the step before.*`truncate`.*`check_steps=False`"
PAIRS = Buffer(16, view=Transitions(2))


def stateful(buffer=PAIRS, example=None, **options):
    return Stateful(buffer, buffer.init(example or step()), **options)


def items(replay, buffer=PAIRS):
    data = everything(buffer, replay.state).data
    return list(zip(data["obs"].tolist(), data["next_obs"].tolist(), strict=True))


class TestGaps:
    def test_a_reset_by_hand_is_refused_until_the_episode_is_truncated(self):
        replay = stateful()
        replay.add(step(0))
        replay.add(step(1))
        with pytest.raises(ValueError, match=f"Nothing was added. In env 0, {GAP}"):
            replay.add(step(100))
        replay.truncate()
        replay.add(step(100))
        replay.add(step(101))
        assert items(replay) == [(0, 2), (1, 2), (100, 102)]

    def test_steps_that_are_left_out_are_a_gap_unless_they_truncate(self):
        replay, steps = stateful(), stack([step(i) for i in range(6)])
        mask = np.array([1, 1, 0, 0, 1, 1], bool)
        with pytest.raises(ValueError, match=f"because of row 4.*{GAP}"):
            replay.extend(steps, mask=mask)
        replay.extend(steps, mask=mask, truncate=~mask)
        assert items(replay) == [(0, 2), (1, 2), (4, 6)]

    def test_it_can_be_turned_off(self):
        replay = stateful(check_steps=False)
        replay.extend(stack([step(0), step(100)]))
        assert items(replay) == [(0, 101)]

    @pytest.mark.slow_after_first
    @pytest.mark.parametrize(
        ("options", "is_refused"),
        [
            ({"view": Transitions(1)}, False),
            ({}, False),
            ({"view": Transitions(1, next_fields=("reward",))}, True),
            ({"view": Sequences(1, before=1)}, True),
            ({"view": Episodes(1)}, True),
            ({"codecs": {"obs": SharedNext()}}, True),
            ({"view": Transitions(2), "fields": Fields(next_obs=None)}, False),
        ],
    )
    def test_a_gap_matters_only_where_steps_are_joined_or_shared(self, options, is_refused):
        replay, shuffled = stateful(Buffer(8, **options)), stack([step(5), step(2)])
        if is_refused:
            with pytest.raises(ValueError, match=GAP):
                replay.extend(shuffled)
        else:
            replay.extend(shuffled)
        assert replay.stats()["num_steps"] == (0 if is_refused else 2)

    @pytest.mark.slow_after_first
    @pytest.mark.parametrize("how", ["state", "apply", "device arrays"])
    def test_steps_that_it_did_not_see_count_too(self, how):
        replay = Stateful(PAIRS, filled(PAIRS, [step(0), step(1)] if how == "state" else [step(0)]))
        if how == "apply":
            replay.apply(lambda state, step: (PAIRS.add(state, step), None), step(1))
        elif how == "device arrays":
            replay.add(jax.tree.map(jnp.asarray, step(1)))
        with pytest.raises(ValueError, match=GAP):
            replay.add(step(100))
        replay.add(step(2))
        replay.apply(lambda state: (PAIRS.add(state, step(3)), None))
        replay.add(step(4, end="X"))
        assert items(replay) == [(0, 2), (1, 3), (2, 4), (3, 5), (4, 5)]

    @pytest.mark.slow
    def test_a_rounded_observation_in_the_state_is_no_gap(self):
        buffer = Buffer(8, view=Transitions(2), codecs={"obs": Cast(np.float16)})
        replay = Stateful(buffer, filled(buffer, [step(0.1, 0.2)]))
        replay.add(step(0.2, 0.3))
        with pytest.raises(ValueError, match=GAP):
            replay.add(step(7))

    @pytest.mark.slow
    def test_a_step_that_a_full_queue_refused_can_be_added_later(self):
        queue = Buffer(2, view=Transitions(2), overwrite=False)
        replay = stateful(queue)
        with pytest.raises(RuntimeError, match="first 2 rows"):
            replay.extend(stack([step(i) for i in range(3)]))
        replay.pop()
        with pytest.raises(ValueError, match=GAP):
            replay.add(step(3))
        replay.add(step(2))
        assert items(replay, queue) == [(1, 3)]

    @pytest.mark.slow
    def test_nans_nested_observations_and_flags_as_functions(self):
        def nested(x, next_x, done=False):
            obs = [{"a": np.float32([value, np.nan]), "b": np.int8(3)} for value in (x, next_x)]
            return {"obs": obs[0], "next_obs": obs[1], "reward": 0.0, "over": [done, True]}

        fields = Fields(terminated=lambda s: s["over"].all(), truncated=lambda s: False)
        example = nested(0, 0) | {"over": np.zeros(2, bool)}
        replay = stateful(Buffer(8, view=Transitions(2), fields=fields), example)
        for each in (nested(0, 1), nested(1, 2, done=True), nested(7, 8)):
            replay.add(each)
        with pytest.raises(ValueError, match=r"`obs\.a` is not the `next_obs\.a`"):
            replay.add(nested(9, 10))

    @needs_meshes
    @pytest.mark.slow
    def test_a_sharded_buffer_in_a_mixture(self):
        buffer = Buffer(8, num_envs=2, view=Transitions(2))
        buffer = Sharded(buffer, jax.make_mesh((2,), ("x",)), "x")
        state = buffer.add(buffer.init(step()), stack([step(0), step(10)]))
        replay = Stateful(Mixture({"a": buffer}), {"a": state})
        with pytest.raises(ValueError, match=f"In env 1, {GAP}"):
            replay.add(stack([step(1), step(20)]), source="a")
        replay.add(stack([step(1), step(11)]), source="a")
        assert replay.num_items() == 2

    @pytest.mark.parametrize("seed", range(3))
    def test_random_programs_against_a_loop_over_each_envs_steps(self, seed, monkeypatch):
        monkeypatch.setattr("jaxreplay._src.stateful.continuity.check._CHUNK_WORDS", 6)
        random, expected = np.random.default_rng(seed), [None] * 3
        replay = stateful(Buffer(30, num_envs=3, view=Transitions(2)))
        for _ in range(200):
            shape = (random.choice([1, 1, 1, 2, 5]), 3)
            ends, masked, cut, jumps = random.random((4, *shape)) < [
                [[0.1]],
                [[0.2]],
                [[0.1]],
                [[0.1]],
            ]
            cut &= random.random() < 0.5
            steps, after, has_gap = [[None] * 3 for _ in ends], list(expected), False
            for t, env in np.ndindex(shape):
                is_free = after[env] is None
                obs = random.integers(10**6) if is_free or jumps[t, env] else after[env]
                steps[t][env] = step(obs, end="T" * int(ends[t, env]))
                has_gap |= not (is_free or masked[t, env]) and obs != after[env]
                after[env] = after[env] if masked[t, env] else obs + 1
                after[env] = None if ends[t, env] or cut[t, env] else after[env]
            given = stack([stack(row) for row in steps]), ~masked, cut if cut.any() else None
            write, given = (
                (replay.add, rows(given, 0)) if len(ends) == 1 else (replay.extend, given)
            )
            if has_gap:
                with pytest.raises(ValueError, match=GAP):
                    write(given[0], mask=given[1], truncate=given[2])
            else:
                write(given[0], mask=given[1], truncate=given[2])
                expected = after


FRAMES = np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)
STACKS = np.lib.stride_tricks.sliding_window_view(FRAMES, 4, 0)  # The frames are on the last axis.


def of_observations(obs, *left_out):
    steps = stack([step()] * (len(obs) - 1)) | {"obs": obs[:-1], "next_obs": obs[1:]}
    return {name: x for name, x in steps.items() if name not in left_out}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("left_out", [(), ("next_obs",), ("next_obs", "terminated", "truncated")])
def test_observations_that_frame_stack_cannot_share(left_out):
    def held(obs, **codec):
        steps = of_observations(obs, *left_out)
        buffer = Buffer(36, codecs={"obs": FrameStack(4, axis=-1, **codec)})
        replay = stateful(buffer, rows(steps, 0))
        replay.extend(steps)
        return replay.stats()["num_steps"]

    normalized = STACKS - np.arange(len(STACKS), dtype=np.uint8)[:, None, None, None]
    for obs in (FRAMES, normalized, STACKS[..., ::-1]):
        with pytest.raises(ValueError, match=r"not the stack before it.*`axis` and `newest_first`"):
            held(obs)
    assert held(STACKS) == held(STACKS[..., ::-1], newest_first=True) == 36


def test_stacks_without_flags_may_begin_new_episodes():
    obs = np.concatenate([STACKS[:5]] * 20)
    replay = stateful(Buffer(500, codecs={"obs": FrameStack(4, axis=-1)}), {"obs": obs[0]})
    replay.extend({"obs": obs})
    assert replay.stats()["num_steps"] == 100


def play(envs, mode, count, policy=None):
    """Yields steps as the env returns them, the true final observations, and the right mask."""
    envs.action_space.seed(0)
    obs, done = envs.reset(seed=0)[0], np.zeros(envs.num_envs, bool)
    for t in range(count):
        action = envs.action_space.sample() if policy is None else np.full(len(done), policy(t))
        next_obs, reward, terminated, truncated, info = envs.step(action)
        mask, done = ~done | (mode != AutoresetMode.NEXT_STEP), terminated | truncated
        final = jax.tree.map(np.copy, next_obs)
        for env in np.flatnonzero(done) if mode == AutoresetMode.SAME_STEP else ():
            final[env] = info["final_obs"][env]
        values = obs, next_obs, reward, terminated, truncated
        yield jax.tree.map(np.copy, dict(zip(step(), values, strict=True))), final, mask
        obs = jax.tree.map(np.copy, next_obs)
        if mode == AutoresetMode.DISABLED and done.any():
            obs = envs.reset(options={"reset_mask": done})[0]
    envs.close()


def classic(name, mode, count, policy=None, **options):
    envs = gymnasium.make_vec(name, 4, "sync", {"autoreset_mode": mode}, **options)
    return list(play(envs, mode, count, policy))


def replay_for(played, **options):
    num_envs = len(played[0][2])
    buffer = Buffer(100 * num_envs, num_envs=num_envs, view=Transitions(3), **options)
    return stateful(buffer, rows(played[0][0], 0))


class TestResets:
    @pytest.mark.slow_after_first
    @pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
    def test_gymnasiums_reset_steps_without_a_mask(self, name):
        played = classic(name, AutoresetMode.NEXT_STEP, 150, max_episode_steps=30)
        advice = r"keep beginning at the final observation.*before\. If the step.*`mask=~prev"
        with pytest.raises(ValueError, match=advice):
            list(map(replay_for(played).add, (steps for steps, *_ in played)))
        with pytest.raises(ValueError, match=advice):
            replay_for(played).extend(stack([steps for steps, *_ in played]))

    @pytest.mark.slow
    def test_the_reset_as_next_obs_at_time_limits(self):
        played = classic("Pendulum-v1", AutoresetMode.SAME_STEP, 50, max_episode_steps=10)
        steps = stack([steps for steps, *_ in played])
        with pytest.raises(ValueError, match=r"row 40.*before\. If the env.*`Fields\(next_obs=N"):
            replay_for(played).extend(steps)
        replay = replay_for(played, fields=Fields(next_obs=None))
        replay.extend(steps)
        assert replay.num_items() == 4 * 45

    def test_a_reset_that_is_always_the_same_as_next_obs(self):
        episode = [step(0, reward=1), step(1, reward=1), step(2, 0, reward=1, end="X")]
        with pytest.raises(ValueError, match=r"`Fields\(next_obs=None\)`"):
            stateful().extend(stack(episode * 5))

    def test_reset_steps_whose_reward_was_shaped(self):
        episode = [step(0, reward=1), step(1, reward=1, end="T"), step(2, 0, reward=-0.1)]
        with pytest.raises(ValueError, match=r"row 47\..*`mask=~previous_done`"):
            stateful().extend(stack(episode * 20))

    def test_it_is_found_in_a_loop_that_learns_through_apply(self):
        def learn(state):
            return state, None

        def train():
            for each in [step(0, reward=1), step(1, 0, reward=1, end="X")] * 5:
                replay.add(each)
                replay.apply(learn)

        replay = stateful()
        with pytest.raises(ValueError, match="keep beginning"):
            train()

    def test_it_is_found_after_a_long_run_without_it(self):
        replay = stateful()
        replay.extend(stack([step(0, reward=1), step(1, reward=1, end="X")] * 101))
        with pytest.raises(ValueError, match=r"row 36\..*keep beginning"):
            replay.extend(stack([step(0, reward=1), step(1, 0, reward=1, end="X")] * 20))

    @pytest.mark.parametrize(
        "episode",
        [
            [step(0, 0), step(0, 0, end="X")],
            [step(0, 0, end="X")],
            [step(0, 1), step(1, 0), step(0, 1), step(1, 0, end="X")],
            [step(0, 1, end="T"), step(1, 0, end="T")],
        ],
        ids=["constant", "bandit", "pacing at the start", "contextual bandit"],
    )
    def test_episodes_that_end_where_they_begin_and_do_no_harm(self, episode):
        replay = stateful()
        for each in episode * 20:
            replay.add(each)
        replay.extend(stack(episode * 20))
        assert replay.span()[1] == 40 * len(episode)

    @pytest.mark.slow_after_first
    @pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("FrozenLake-v1", {"max_episode_steps": 3}),
            ("FrozenLake-v1", {"max_episode_steps": 5, "policy": lambda t: 3}),
            ("FrozenLake-v1", {"max_episode_steps": 5, "policy": lambda t: 0, "is_slippery": 0}),
            ("Taxi-v4", {"max_episode_steps": 4}),
            ("CliffWalking-v1", {"max_episode_steps": 3}),
            ("CartPole-v1", {"max_episode_steps": 15}),
            ("MountainCar-v0", {"max_episode_steps": 15}),
            ("Acrobot-v1", {"max_episode_steps": 15}),
        ],
    )  # fmt: skip
    def test_envs_that_are_used_correctly_raise_no_alarm(self, name, options, mode):
        played = classic(name, mode, 600, **options)
        replay = replay_for(played, codecs={"obs": SharedNext(episode_length=1)})
        for steps, final, mask in played:
            replay.add(steps | {"next_obs": final}, mask=mask)
        assert replay.span()[1].tolist() == sum(mask for *_, mask in played).tolist()

    @pytest.mark.slow
    @pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
    def test_atari_raises_no_alarm(self, mode):
        def wrapped():
            env = gymnasium.make("ALE/Breakout-v5", frameskip=4, max_episode_steps=25)
            space = gymnasium.spaces.Box(0, 255, (84, 80), np.uint8)
            env = gymnasium.wrappers.TransformObservation(env, lambda x: x[42::2, ::2, 0], space)
            return gymnasium.wrappers.FrameStackObservation(env, 4)

        makers = [lambda: gymnasium.vector.SyncVectorEnv([wrapped] * 2, autoreset_mode=mode)]
        if mode != AutoresetMode.DISABLED:
            own = {"max_num_frames_per_episode": 120, "num_threads": 1, "autoreset_mode": mode}
            makers.append(lambda: ale_py.AtariVectorEnv("breakout", 2, **own))
        for make in makers:
            played = list(play(make(), mode, 200))
            assert sum(steps["truncated"] for steps, *_ in played).min() > 5
            replay = replay_for(played, codecs={"obs": FrameStack(4, episode_length=10)})
            for steps, final, mask in played:
                replay.add(steps | {"next_obs": final}, mask=mask)
            assert replay.stats()["unshared_steps"] == 0


class TestWriters:
    def test_a_gap_is_refused_in_the_actor_and_the_writer_goes_on(self):
        replay = stateful()
        with replay, replay.writer(0) as writer:
            writer.add(step(0))
            with pytest.raises(ValueError, match=GAP):
                writer.add(step(100))
            with pytest.raises(ValueError, match=GAP):
                writer.extend(stack([step(1), step(100)]))
            writer.truncate()
            writer.add(step(100))
        assert items(replay) == [(0, 1), (100, 101)]

    def test_a_function_of_bools_goes_to_the_actor(self):
        fields = Fields(
            terminated=lambda s: s["terminated"] & ~s["truncated"], truncated=lambda s: False
        )
        replay = stateful(Buffer(16, view=Transitions(2), fields=fields))
        with replay, pickle.loads(pickle.dumps(replay.writer(0))) as writer:
            writer.add(step(0, end="T"))
            writer.extend(stack([step(10, end="T"), step(20, end="TX")]))
            with pytest.raises(ValueError, match=GAP):
                writer.add(step(30))

    def test_they_follow_the_setting(self):
        replay = stateful(check_steps=False)
        with replay, replay.writer(0) as writer:
            writer.extend(stack([step(0), step(100)]))
        assert items(replay) == [(0, 101), (100, 101)]

    @pytest.mark.slow
    def test_with_a_flag_that_needs_jax_the_learner_refuses_only_that_writer(self):
        fields = Fields(terminated=lambda s: s["terminated"] & (s["reward"] >= 0))
        buffer = Buffer(16, num_envs=2, view=Transitions(2), fields=fields)
        with stateful(buffer) as replay:
            bad, good = replay.writer(0), replay.writer(1)
            good.extend(stack([step(10, end="T"), step(20)]))
            bad.extend(stack([step(0), step(1), step(100), step(101)]))
            with pytest.raises(RuntimeError, match=f"last 2 rows were not added.*env 0.*{GAP}"):
                bad.close()
            good.close()
        assert items(replay, buffer) == [(0, 2), (1, 2), (10, 11), (20, 21)]
