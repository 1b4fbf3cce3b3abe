"""The manual's `Fields` for each env library give right targets on that library's real steps.

Each test takes its `Fields` from the manual's table. It finds the episodes' ends in some other way
than those `Fields` do, such as by counting steps and looking at the physics.
"""

import importlib.util
import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import stack

import jaxreplay

MANUAL = Path(__file__).parents[2] / "docs/guides/steps.md"
MIGRATING = MANUAL.with_name("migrating.md")
TABLE = dict(re.findall(r"^\| (.*?) \|.*\| `(Fields\(.*\))` \|$", MANUAL.read_text(), re.MULTILINE))
TIMED_OUT = dict(re.findall(r"^\| (.*?) \|.*`(.*?)` as `timed_out` \|", MANUAL.read_text(), re.M))
N_STEP, GAMMA, NUM_ENVS, NUM_STEPS = 3, 0.9, 8, 60


def needs_envs_extra(test):
    return pytest.mark.slow(pytest.mark.envs(test))


def library(name):
    """Skips if the library is absent. Unlike `importorskip`, it fails if one is broken."""
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip("needs the `envs` extra")
    return importlib.import_module(name)


def fields_for(row):
    return eval(TABLE[row], {"Fields": jaxreplay.Fields})


def timed_out(row, **names):
    return eval(TIMED_OUT[row], names)


class Truth(NamedTuple):
    """What happened in one step. `next_obs` is None if the buffer is never told it."""

    obs: Any
    reward: Any
    next_obs: Any = None
    discount: float = 1.0


class Episode(NamedTuple):
    steps: list[Truth]
    terminated: bool


def at(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)


def finished_episodes(truth, is_terminal, limit, env, is_real=None):
    """Cuts one env's column of a `[T, E]` rollout at terminal states and after `limit` steps."""
    episodes, steps = [], []
    for t in range(len(is_terminal)):
        if is_real is None or is_real[t, env]:
            steps.append(Truth(**at(truth, t, env)))
            if is_terminal[t, env] or len(steps) == limit:
                episodes.append(Episode(steps, bool(is_terminal[t, env])))
                steps = []
    return episodes


def split(truth, is_terminal, limit, is_real=None):
    envs = range(is_terminal.shape[1])
    return [finished_episodes(truth, is_terminal, limit, env, is_real) for env in envs]


def hiding_late_terminations(episodes, limit):
    """A termination in the very last step looks like the time limit, and starts no transition."""
    return [[Episode(e.steps, len(e.steps) < limit) for e in env] for env in episodes]


def kinds_of_end(episodes):
    return {"terminated" if e.terminated else "truncated" for env in episodes for e in env}


def n_step_item(episode, start):
    """The return, the discount and the observation to bootstrap from, or None if there is none."""
    steps, usable = episode.steps, len(episode.steps)
    if steps[0].next_obs is None and not episode.terminated:
        usable -= 1  # Nobody knows where the last step led.
    if start == usable:
        return None
    stop, total, discount = min(start + N_STEP, usable), 0.0, 1.0
    for step in steps[start:stop]:
        total, discount = total + discount * step.reward, discount * GAMMA * step.discount
    if episode.terminated and stop == len(steps):
        return total, 0.0, None
    return total, discount, steps[stop].obs if step.next_obs is None else step.next_obs


def assert_close(actual, expected):
    """Compares the numbers in order, so that a dict of agents matches an array of them."""
    a, b = (np.concatenate(list(map(np.ravel, jax.tree.leaves(x)))) for x in (actual, expected))
    assert a.shape == b.shape
    np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def check(fields, steps, episodes, mask=None, last_fields=()):
    """Compares every item of the finished `episodes`, and returns the batch as `[E, T]` rows."""
    num_steps, num_envs = jax.tree.leaves(steps)[0].shape[:2]
    view = jaxreplay.Transitions(N_STEP, discount=GAMMA, last_fields=last_fields)
    buffer = jaxreplay.Buffer(num_steps * num_envs, num_envs=num_envs, view=view, fields=fields)
    state = buffer.extend(buffer.init(at(steps, 0, 0)), steps, mask=mask)
    index = jaxreplay.Index(*np.indices((num_envs, num_steps)).reshape(2, -1))
    batch = jax.device_get(buffer.get(state, index))
    batch = jax.tree.map(lambda x: x.reshape(num_envs, num_steps, *x.shape[1:]), batch)
    data = batch.data if isinstance(batch.data, dict) else batch.data._asdict()
    next_obs = data[fields.next_obs] if fields.next_obs else batch.next[fields.obs]

    for env, its_episodes in enumerate(episodes):
        starts = [(e, start) for e in its_episodes for start in range(len(e.steps))]
        assert starts
        for t, (episode, start) in enumerate(starts):
            item = n_step_item(episode, start)
            assert batch.valid[env, t] == (item is not None), (env, t)
            if item is not None:
                assert_close(at(data[fields.obs], env, t), episode.steps[start].obs)
                assert_close((at(data["reward"], env, t), batch.discount[env, t]), item[:2])
                if item[2] is not None:
                    assert_close(at(next_obs, env, t), item[2])

    finished = [episode.steps for its_episodes in episodes for episode in its_episodes]
    stats = buffer.episode_stats(state)
    assert stats["count"] == len(finished)
    returns = [sum(step.reward for step in steps) for steps in finished]
    for name, values in {"return": returns, "length": list(map(len, finished))}.items():
        for summary in (np.mean, np.min, np.max):
            assert_close(stats[f"{name}_{summary.__name__}"], summary(values, axis=0))
    return batch


def roll_out(reset, step):
    """Runs one env's `step(state, key) -> (state, outputs)` in many, giving `[T, E]` outputs."""

    def one_env(key):
        return jax.lax.scan(step, reset(key), jax.random.split(key, NUM_STEPS))[1]

    keys = jax.random.split(jax.random.PRNGKey(0), NUM_ENVS)
    return jax.device_get(jax.jit(jax.vmap(one_env, out_axes=1))(keys))


def only(steps, *names):
    return {name: steps[name] for name in names}


def has_fallen(cartpole_obs):
    return (abs(cartpole_obs[..., 0]) > 2.4) | (abs(cartpole_obs[..., 2]) > np.radians(12))


def gymnasium_steps(mode, limit):
    def make():
        return gymnasium.make("CartPole-v1", max_episode_steps=limit)

    envs = gymnasium.vector.SyncVectorEnv([make] * NUM_ENVS, autoreset_mode=mode)
    (obs, _), steps, final = envs.reset(seed=0), [], []
    for action in np.random.default_rng(0).integers(0, 2, (NUM_STEPS, NUM_ENVS)):
        next_obs, reward, terminated, truncated, info = envs.step(action)
        flags = {"terminated": terminated, "truncated": truncated}
        steps.append({"obs": obs, "action": action, "reward": reward, "next_obs": next_obs} | flags)
        in_info = info.get("final_obs", [None] * NUM_ENVS)
        final.append([a if b is None else b for a, b in zip(next_obs, in_info, strict=True)])
        obs = next_obs
    return stack(steps), np.array(final)


def test_gymnasium():
    steps, final_obs = gymnasium_steps(gymnasium.vector.AutoresetMode.NEXT_STEP, limit=15)
    is_real = steps["reward"] == 1  # CartPole rewards every step but the one that only resets.
    episodes = split(only(steps, "obs", "reward", "next_obs"), has_fallen(final_obs), 15, is_real)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}

    done = steps["terminated"] | steps["truncated"]
    previous_done = np.concatenate([np.zeros((1, NUM_ENVS), bool), done[:-1]])
    check(fields_for("Gymnasium"), steps, episodes, mask=~previous_done)


@pytest.mark.slow
def test_gymnasium_resetting_in_the_same_step():
    steps, final_obs = gymnasium_steps(gymnasium.vector.AutoresetMode.SAME_STEP, limit=15)
    episodes = split(only(steps, "obs", "reward"), has_fallen(final_obs), 15)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    del steps["next_obs"]
    check(fields_for("Gymnasium with `AutoresetMode.SAME_STEP`"), steps, episodes)

    # A `VecEnv` resets in the same way, and derives its two flags like this. It needs PyTorch.
    terminated, truncated = steps.pop("terminated"), steps.pop("truncated")
    steps |= {"done": terminated | truncated, "timed_out": truncated & ~terminated}
    check(fields_for("Stable-Baselines3's `VecEnv`"), steps, episodes)


@pytest.fixture(scope="module")
def gymnax_steps():
    env, params = library("gymnax").make("CartPole-v1")
    params = params.replace(max_steps_in_episode=15)

    def step(carry, key):
        (obs, state), action = carry, jax.random.randint(key, (), 0, 2)
        *after, reward, terminated, truncated, info = env.step(key, state, action, params)
        return tuple(after), {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": info["final_observation"],
            "terminated": terminated,
            "truncated": truncated,
            "timed_out": timed_out("gymnax 0.0.9", state=state, params=params),
        }

    return roll_out(lambda key: env.reset(key, params), step)


@needs_envs_extra
def test_gymnax(gymnax_steps):
    truth = only(gymnax_steps, "obs", "reward", "next_obs")
    episodes = split(truth, has_fallen(truth["next_obs"]), 15)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    steps = truth | only(gymnax_steps, "action", "terminated", "truncated")
    check(fields_for("gymnax 1.x"), steps, episodes)


@needs_envs_extra
def test_gymnax_with_only_done(gymnax_steps):
    """Version 0.0.9 can't be installed beside 1.x, so this hides what it doesn't return."""
    truth = only(gymnax_steps, "obs", "reward")
    done = gymnax_steps["terminated"] | gymnax_steps["truncated"]
    episodes = hiding_late_terminations(split(truth, has_fallen(gymnax_steps["next_obs"]), 15), 15)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    steps = truth | only(gymnax_steps, "action", "timed_out") | {"done": done}
    check(fields_for("gymnax 0.0.9"), steps, episodes)


@pytest.fixture(scope="module")
def brax_rollout():
    """Brax's own `Transition`s, and the episodes that the env beneath its wrappers went through."""
    envs, acting = library("brax.envs"), library("brax.training.acting")
    pendulum, limit = envs.get_environment("inverted_pendulum", backend="positional"), 15
    env = envs.training.wrap(pendulum, episode_length=limit)

    def policy(obs, key):
        return jax.random.uniform(key, (NUM_ENVS, 1), minval=-1), {}

    def step(state, key):
        after, transition = acting.actor_step(env, state, policy, key, ("truncation",))
        angle = jax.vmap(pendulum.step)(state, transition.action).obs[:, 1]
        flags = {"done": after.done, "truncation": after.info["truncation"]}
        flags["timed_out"] = timed_out("MuJoCo Playground", info=after.info, episode_length=limit)
        return after, (transition, flags, abs(angle) > 0.2)

    def run(key):
        start = env.reset(jax.random.split(key, NUM_ENVS))
        return jax.lax.scan(step, start, jax.random.split(key, NUM_STEPS))[1]

    transitions, flags, fell = jax.device_get(jax.jit(run)(jax.random.PRNGKey(0)))
    truth = {"obs": transitions.observation, "reward": transitions.reward}
    episodes = split(truth, fell, limit)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    assert any(e.terminated and len(e.steps) == limit for env in episodes for e in env)
    steps = truth | {"action": transitions.action}
    return {
        "Brax": (steps | only(flags, "done", "truncation"), episodes),
        "Brax's `Transition`": (transitions._replace(next_observation=None), episodes),
        # Playground counts steps with Brax's wrapper.
        "MuJoCo Playground": (
            steps | only(flags, "done", "timed_out"),
            hiding_late_terminations(episodes, limit),
        ),
    }


@needs_envs_extra
@pytest.mark.parametrize("row", ["Brax", "Brax's `Transition`", "MuJoCo Playground"])
def test_brax(brax_rollout, row):
    check(fields_for(row), *brax_rollout[row])


@needs_envs_extra
def test_dm_env():
    dm_env = library("dm_env")
    timesteps = [
        dm_env.restart(0.0),
        dm_env.transition(1.0, 1.0, discount=0.5),
        dm_env.transition(2.0, 2.0, discount=0.0),  # This stops the return, but not the episode.
        dm_env.transition(4.0, 3.0),
        dm_env.truncation(8.0, 4.0, discount=0.25),
        dm_env.restart(10.0),
        dm_env.transition(16.0, 11.0),
        dm_env.termination(32.0, 12.0),
    ]
    steps = [
        {"obs": old.observation, "reward": new.reward, "next_obs": new.observation}
        | {"discount": new.discount, "last": new.last()}
        for old, new in itertools.pairwise(timesteps)
        if not new.first()
    ]
    first = [Truth(0, 1, 1, 0.5), Truth(1, 2, 2, 0), Truth(2, 4, 3), Truth(3, 8, 4, 0.25)]
    episodes = [Episode(first, False), Episode([Truth(10, 16, 11), Truth(11, 32, 12)], True)]
    check(fields_for("dm_env"), jax.tree.map(lambda x: x[:, None], stack(steps)), [episodes])


@needs_envs_extra
def test_jumanji_with_the_port_of_flashbaxs_anakin_notebooks():
    page = {"jaxreplay": jaxreplay}
    exec(re.findall(r"^```python\n(.*?)^```$", MIGRATING.read_text(), re.M | re.S)[-1], page)
    snake = library("jumanji").make("Snake-v1", num_rows=4, num_cols=4, time_limit=5)
    env = library("jumanji.wrappers").AutoResetWrapper(snake)

    def step(carry, key):
        (state, timestep), action = carry, jax.random.randint(key, (), 0, 4)
        *after, step = page["anakin_step"](env, state, timestep, action)
        crashes = ~timestep.observation.action_mask[action]
        return tuple(after), (step, crashes, timed_out("Jumanji", state=state, env=env))

    steps, crashes, at_limit = roll_out(env.reset, step)
    episodes = split(only(steps, "obs", "reward"), crashes, 5)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    episodes = hiding_late_terminations(episodes, 5)
    check(page["fields"], steps, episodes)
    check(fields_for("Jumanji"), steps | {"timed_out": at_limit}, episodes)


@needs_envs_extra
def test_jumanji_with_a_discount_for_each_agent():
    connector = library("jumanji.environments.routing.connector.env")
    generator = library("jumanji.environments.routing.connector.generator")
    game = connector.Connector(generator.UniformRandomGenerator(4, num_agents=2), time_limit=6)
    env = library("jumanji.wrappers").AutoResetWrapper(game, next_obs_in_extras=True)

    def step(carry, key):
        state, old = carry
        action = jax.random.categorical(key, jnp.log(old.observation.action_mask))
        new_state, new = env.step(state, action)
        step = {"obs": old.observation, "reward": new.reward, "discount": new.discount}
        step |= {"done": new.last(), "timed_out": timed_out("Jumanji", state=state, env=env)}
        can_move = new.extras["next_obs"].action_mask[..., 1:].any(-1)  # Action 0 waits.
        return (new_state, new), (step, can_move)

    steps, can_move = roll_out(env.reset, step)
    episodes = split(only(steps, "obs", "reward"), ~can_move.any(-1), 6)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    episodes = hiding_late_terminations(episodes, 6)
    batch = check(fields_for("Jumanji"), steps, episodes, last_fields=("discount",))

    bootstraps = batch.discount > 0
    can_move = batch.next["obs"].action_mask[..., 1:].any(-1)[bootstraps]
    assert (can_move.sum(-1) == 1).any()
    assert (batch.data["discount"][bootstraps] == can_move).all()


def jaxmarl_steps(env, num_actions):
    """The `[T, E]` steps, what `Truth` holds of them, and the env's states before each."""

    def step(carry, key):
        (obs, state), choices = carry, jax.random.randint(key, (env.num_agents,), 0, num_actions)
        actions = dict(zip(env.agents, choices, strict=True))
        *after, rewards, dones, _ = env.step(key, state, actions)
        step = {"obs": obs, "action": actions, "reward": rewards, "done": dones["__all__"]}
        step["timed_out"] = timed_out("JaxMARL", done=step["done"], state=state, env=env)
        return tuple(after), (step, state)

    steps, states = roll_out(env.reset, step)
    rewards = np.stack([steps["reward"][agent] for agent in env.agents], -1)
    return steps, {"obs": steps["obs"], "reward": rewards}, states


@needs_envs_extra
def test_jaxmarl_with_only_a_time_limit():
    steps, truth, _ = jaxmarl_steps(library("jaxmarl").make("MPE_simple_spread_v3", max_steps=9), 5)
    limit = 10  # MPE ends an episode one step after `max_steps`.
    check(fields_for("JaxMARL"), steps, split(truth, np.zeros((NUM_STEPS, NUM_ENVS), bool), limit))


@needs_envs_extra
def test_jaxmarl_with_both_kinds_of_end():
    env = library("jaxmarl").make("switch_riddle", num_agents=3)
    steps, truth, states = jaxmarl_steps(env, 3)
    actions = [steps["action"][agent] for agent in env.agents]
    tells = np.choose(states.agent_in_room, actions) == env.game_actions["TELL"]
    episodes = split(truth, tells, env.max_steps)
    assert kinds_of_end(episodes) == {"terminated", "truncated"}
    check(fields_for("JaxMARL"), steps, hiding_late_terminations(episodes, env.max_steps))


@needs_envs_extra
@pytest.mark.parametrize(("game", "moves_twice"), [("tic_tac_toe", False), ("leduc_holdem", True)])
def test_pgx(game, moves_twice):
    env = library("pgx").make(game)
    step_and_reset = library("pgx.experimental").auto_reset(env.step, env.init)

    def step(before, key):
        action_key, step_key = jax.random.split(key)
        action = jax.random.categorical(action_key, jnp.log(before.legal_action_mask))
        after = step_and_reset(before, action, step_key)
        step = {
            "obs": before.observation,
            "action": action,
            "reward": after.rewards[before.current_player],
            "terminated": after.terminated,
            "truncated": after.truncated,
            "sign": jnp.where(after.current_player == before.current_player, 1.0, -1.0),
        }
        return after, (step, before.current_player, after.rewards)

    steps, mover, rewards = roll_out(env.init, step)
    assert ((steps["sign"] == 1) & ~steps["terminated"]).any() == moves_twice
    truth = only(steps, "obs", "reward") | {"discount": steps["sign"]}
    batch = check(
        fields_for("pgx, with two players"), steps, split(truth, steps["terminated"], None)
    )

    # Without any signs: a target is the mover's own payoff, or the value of whoever moves next.
    payoffs = set()
    for e, t in np.ndindex(NUM_ENVS, NUM_STEPS - N_STEP):
        ends = [k for k in range(N_STEP) if steps["terminated"][t + k, e]]
        if ends:
            expected = GAMMA ** ends[0] * rewards[t + ends[0], e, mover[t, e]], 0
        else:
            expected = 0, GAMMA**N_STEP * (1 if mover[t + N_STEP, e] == mover[t, e] else -1)
        assert_close((batch.data["reward"][e, t], batch.discount[e, t]), expected)
        payoffs.add(np.sign(expected[0]))
    assert payoffs == {-1, 0, 1}


@needs_envs_extra
def test_navix_states_render_to_the_pixels_that_the_env_gave():
    library("navix")
    rendering = importlib.import_module("rendering")
    stores = rendering.filled(2000)
    rendering.check(stores)
    pixels, _, states = (sum(x.nbytes for x in jax.tree.leaves(s)) for _, s in stores.values())
    assert states < pixels / 20
