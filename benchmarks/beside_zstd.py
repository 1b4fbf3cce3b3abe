"""`Compressed` beside zstd, on the same stacks of Atari frames. Nothing else should run meanwhile.

python benchmarks/beside_zstd.py [--games NAME ...]
"""

import argparse
import dataclasses
import re

import ale_py
import jax
import jax.numpy as jnp
import numpy as np
import zstandard
from timing import Timing, hardware, take_turns

from jaxreplay import Buffer, Compressed, FrameStack, Stateful

GAMES = [
    "pong",
    "breakout",
    "boxing",
    "freeway",
    "qbert",
    "space_invaders",
    "beam_rider",
    "asterix",
    "ms_pacman",
    "seaquest",
    "enduro",
    "riverraid",
]
BATCH_SIZE, BATCHES_IN_A_CALL = 32, 20


def random_play(game, num_steps):
    """Yields the steps of one env, with ale-py's usual stacks of four 84x84 frames."""
    env, random = ale_py.AtariVectorEnv(game, 1, num_threads=1), np.random.default_rng(0)
    obs = env.reset(seed=0)[0].copy()
    for _ in range(num_steps):
        next_obs, _, *flags, _ = env.step(random.integers(env.single_action_space.n, size=1))
        step = obs[0], next_obs[0].copy(), *(flag[0] for flag in flags)
        yield dict(zip(("obs", "next_obs", "terminated", "truncated"), step, strict=True))
        obs = (env.step(np.zeros(1, int))[0] if np.any(flags) else next_obs).copy()
    env.close()


def filled(buffer, steps):
    replay = Stateful(buffer, buffer.init(steps[0]))
    for start in range(0, len(steps), 256):
        replay.extend(jax.tree.map(lambda *x: np.stack(x), *steps[start : start + 256]))
    return replay


def fitted(plain, steps):
    """Follows the printed advice down from too high a ratio, until every slot is in use."""
    ratio = 50.0
    while True:
        buffer = dataclasses.replace(plain, codecs={"obs": (FrameStack(4), Compressed(ratio))})
        state = filled(buffer, steps).state
        if buffer.num_items(state) == buffer.capacity:
            return ratio, buffer, state
        advice = re.search(r"use Compressed\((.*)\)", str(state))
        ratio = float(advice[1]) if advice else round(0.9 * ratio, 1)


def sampling(buffer, state):
    """Draws batches inside `scan`. Each is carried, so that none can be optimized away."""

    @jax.jit
    def draw(state, seed):
        def sample(key):
            return buffer.sample(state, key, BATCH_SIZE)

        keys = jax.random.split(jax.random.key(seed), BATCHES_IN_A_CALL)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample, keys[0]))
        return jax.lax.scan(lambda _, key: (sample(key), None), empty, keys)[0]

    return lambda seed: jax.block_until_ready(draw(state, seed))


def decompressing(stacks):
    """Only decompresses the 64 stacks of each batch. It doesn't join them into arrays."""
    decompress, random = zstandard.ZstdDecompressor().decompress, np.random.default_rng(0)

    def draw(_):
        for items in random.integers(len(stacks) - 1, size=(BATCHES_IN_A_CALL, BATCH_SIZE)):
            [decompress(stacks[t + later]) for t in items.tolist() for later in (0, 1)]

    return draw


def row(game, capacity, turns):
    steps = list(random_play(game, 2 * capacity))
    ratio, buffer, state = fitted(Buffer(capacity), steps)
    compress = zstandard.ZstdCompressor(level=3).compress
    # A copy, since the result of `compress` may hold on to room for the worst case.
    stacks = [bytes(bytearray(compress(step["obs"]))) for step in steps[-capacity:]]
    calls = {"ours": sampling(buffer, state), "zstd": decompressing(stacks)}
    timings = take_turns(calls, turns, BATCHES_IN_A_CALL)
    sizes = buffer.spec(steps[0], 1).nbytes, sum(map(len, stacks))
    cells = [game, f"{ratio:g}", *(f"{size / capacity:,.0f}" for size in sizes)]
    cells += [*map(Timing.text, timings.values())]
    return [*cells, f"**{timings['ours'].median / timings['zstd'].median:.2f}**"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--capacity", type=int, default=20_000)
    parser.add_argument("--turns", type=int, default=21, help="timings of each contender")
    args = parser.parse_args()
    print(f"{hardware()}; jax {jax.__version__}, ale-py {ale_py.__version__}\n")
    print(
        "| game | ratio | bytes a step | zstd's bytes | sampling, µs | zstd, µs | time / zstd's |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for game in args.games:
        print(f"| {' | '.join(row(game, args.capacity, args.turns))} |", flush=True)


if __name__ == "__main__":
    main()
