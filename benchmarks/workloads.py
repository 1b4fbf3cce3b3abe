"""The work that is measured: its sizes, its random steps, and jaxreplay's cycle."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay

DISCOUNT, ALPHA, BETA = 0.99, 0.6, 0.4
EPISODE_LENGTH = 200
STACK, FRAME = 4, (84, 84)


@dataclasses.dataclass(frozen=True)
class Workload:
    capacity: int = 1_000_000
    num_envs: int = 64
    batch_size: int = 256  # 0 for no sampling.
    rows: int = 1  # The steps added for each env in a cycle: 0, 1, or more for `extend`.
    n_step: int = 3
    length: int = 0  # Of sequences, in place of transitions.
    prioritized: bool = False
    replace: bool = True
    samples_first: bool = False
    pixels: bool = False
    single_frames: bool = False  # jaxreplay gets only each stack's newest frame, and `history`.
    half_life: float = 0  # Of `Recent`.
    by_env: bool = False  # Samples an equal number of rows from each env.
    varies_n: bool = False  # Passes a traced `n_step` for each row.
    dtype: str = "float32"
    obs_size: int = 17
    action_size: int = 0  # Of a vector of floats, in place of one integer.
    masked: bool = False
    has_next_obs: bool = True
    view: Any = None  # In place of transitions and of sequences that cross.
    initial: Any = "max"
    seeds: int = 0  # How many states to `vmap` over, each with this capacity.

    @property
    def ring_length(self):
        return -(-self.capacity // self.num_envs)

    def random_steps(self, key, count):
        """`[count, num_envs]` steps of episodes whose observations continue each other."""
        shape, keys = (count, self.num_envs), jax.random.split(key, 5)
        ends = jax.random.uniform(keys[0], shape) < 1 / EPISODE_LENGTH
        ends = ends.at[-1].set(True) if self.pixels else ends  # The steps are used again.
        truncated = ends & (jax.random.uniform(keys[1], shape) < 0.5)
        if self.pixels:
            frames = jax.random.bits(keys[2], (count + STACK, self.num_envs, *FRAME), jnp.uint8)
            seen = jnp.stack([frames[i : i + count + 1] for i in range(STACK)], axis=2)
            # Each episode's frames differ from the last one's, as after a reset.
            episode = (jnp.cumsum(ends, 0) - ends).astype(jnp.uint8)[..., None, None, None]
            obs, next_obs = seen[:-1] + episode, seen[1:] + episode
        else:
            both = jax.random.normal(keys[2], (2, *shape, self.obs_size))
            obs, next_obs = both.astype(self.dtype)
        return {
            "obs": obs,
            "action": jax.random.normal(keys[3], (*shape, self.action_size))
            if self.action_size
            else jax.random.randint(keys[3], shape, 0, 18),
            "reward": jax.random.normal(keys[4], shape),
            **({"next_obs": next_obs} if self.has_next_obs else {}),
            "terminated": ends & ~truncated,
            "truncated": truncated,
        }

    def inputs(self):
        """The steps of one `scan`, with leading shape `[cycles, rows, num_envs]`."""
        size = max(self.num_envs * max(self.rows, 1), self.batch_size)
        # An accelerator needs a longer `scan` than a CPU to outweigh the cost of calling it.
        items = 2**17 if jax.default_backend() == "cpu" else 2**22
        cycles = max(8, min(EPISODE_LENGTH, items // size))
        steps = self.random_steps(jax.random.key(1), cycles * max(self.rows, 1))
        return jax.tree.map(lambda x: x.reshape(cycles, -1, *x.shape[1:])[:, : self.rows], steps)

    def as_added(self, steps):
        """What jaxreplay gets of the steps, or of the example."""
        if not self.single_frames:
            return steps
        return {name: x[..., -1, :, :] if "obs" in name else x for name, x in steps.items()}

    def example(self):
        steps = jax.eval_shape(lambda: self.random_steps(jax.random.key(0), 1))
        return jax.tree.map(lambda x: jnp.zeros(x.shape[2:], x.dtype), steps)

    def filled(self, state, extend):
        """`state` after random steps have wrapped its rings."""
        count = max(1, min(self.capacity // 7, 2**18) // self.num_envs)
        count = EPISODE_LENGTH if self.pixels else count
        extend = jax.jit(extend, donate_argnums=0)
        steps = self.random_steps(jax.random.key(2), count)
        for _ in range(self.ring_length // count + 2):
            state = jax.block_until_ready(extend(state, steps))
        return state


def td_error(data, discount):
    """A stand-in that costs next to nothing, and depends on the batch as a real one does."""

    def value(obs):
        return obs.reshape(len(obs), -1)[:, 0].astype(jnp.float32)

    return value(data["reward"]) + discount * value(data["next_obs"]) - value(data["obs"])


def buffer_for(work):
    history = STACK if work.single_frames else None
    view = jaxreplay.Transitions(work.n_step, discount=DISCOUNT, history=history)
    sampler = jaxreplay.Recent(work.half_life) if work.half_life else jaxreplay.Uniform()
    codec = jaxreplay.SharedNext() if history else jaxreplay.FrameStack(STACK)
    return jaxreplay.Buffer(
        work.capacity,
        num_envs=work.num_envs,
        view=work.view or (jaxreplay.Sequences(work.length) if work.length else view),
        sampler=jaxreplay.Prioritized(ALPHA, beta=BETA, initial=work.initial)
        if work.prioritized
        else sampler,
        codecs={"obs": codec} if work.pixels and work.has_next_obs else None,
        fields=jaxreplay.Fields(next_obs="next_obs" if work.has_next_obs else None),
    )


def cycle_of(work, buffer):
    """A function from a state, `[rows, num_envs]` steps and a key to the next state and a batch."""

    def add(state, steps):
        steps = work.as_added(steps)
        if work.rows == 1:
            steps = jax.tree.map(lambda x: x[0], steps)
        mask = steps["reward"] > -2 if work.masked else None
        return (buffer.add if work.rows == 1 else buffer.extend)(state, steps, mask=mask)

    def learn(state, key):
        if not work.batch_size:
            return state, None
        # These change from one cycle to the next, so that the compiler can't fold them.
        row = jnp.arange(work.batch_size) + (jax.random.key_data(key)[0] >> 8).astype(jnp.int32)
        env = row % work.num_envs if work.by_env else None
        n_step = 1 + row % work.n_step if work.varies_n else None
        options = {"replace": work.replace, "env": env, "n_step": n_step}
        batch = buffer.sample(state, key, work.batch_size, **options)
        data = batch.data if work.has_next_obs else batch.data | {"next_obs": batch.next["obs"]}
        error = td_error(data, DISCOUNT if batch.discount is None else batch.discount)
        return buffer.update_priorities(state, batch.index, error), batch

    def cycle(state, steps, key):
        if not work.samples_first:
            return learn(add(state, steps), key)
        state, batch = learn(state, key)
        return add(state, steps), batch

    return cycle


change = dataclasses.replace

PRIORITIZED = Workload(prioritized=True)
ATARI = Workload(capacity=100_000, num_envs=8, batch_size=32, n_step=1, pixels=True)
ATARI_FRAMES = change(ATARI, single_frames=True, has_next_obs=False)
SEQUENCES = Workload(batch_size=32, length=64)
SMALL, LARGE = Workload(num_envs=1, batch_size=32), Workload(num_envs=4096, batch_size=4096)
# FastTD3's default settings, with vectors of a humanoid's size.
FAST_TD3 = Workload(128 * 51_200, 128, 32_768, n_step=1, obs_size=151, action_size=61)
