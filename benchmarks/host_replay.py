"""Pixels from replay in host memory, beside a NumPy ring. Nothing else should run meanwhile.

python benchmarks/host_replay.py

Batches go to the first accelerator if there is one, and otherwise to a second CPU device.
"""

import argparse

import jax
import numpy as np
from timing import hardware, take_turns

from jaxreplay import Buffer, FrameStack, Stateful, Transitions

CAPACITY, EPISODE_LENGTH, DISCOUNT = 50_000, 200, 0.99


class NumPyRing:
    """Keeps each frame once, as the buffers of Dopamine and rlpyt do, and gathers stacks."""

    def __init__(self, frames, device):
        self.frames, self.device, self.random = frames, device, np.random.default_rng(0)
        self.action, self.reward = np.zeros(CAPACITY, np.int32), np.ones(CAPACITY, np.float32)
        self.terminated = np.arange(CAPACITY) % EPISODE_LENGTH == EPISODE_LENGTH - 1

    def sample(self, batch_size):
        t = self.random.integers(CAPACITY, size=batch_size)
        stack = t[:, None] + np.arange(4)
        batch = {
            "obs": self.frames[stack],
            "next_obs": self.frames[stack + 1],
            "action": self.action[t],
            "reward": self.reward[t],
            "discount": np.float32(DISCOUNT) * ~self.terminated[t],
            "t": t.astype(np.int32),
        }
        return jax.device_put(batch, self.device)


def host_replay(ring, host):
    """A `Stateful` with the same steps."""
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(ring.frames, 4, 0), -1, 1)
    steps = {"obs": stacks[:-1], "next_obs": stacks[1:], "truncated": np.zeros(CAPACITY, bool)}
    steps |= {"action": ring.action, "reward": ring.reward, "terminated": ring.terminated}
    buffer = Buffer(CAPACITY, view=Transitions(discount=DISCOUNT), codecs={"obs": FrameStack(4)})
    state = buffer.init({name: x[0] for name, x in steps.items()}, device=host)
    replay = Stateful(buffer, state, batch_device=ring.device)
    for start in range(0, CAPACITY, 1000):
        replay.extend({name: x[start : start + 1000] for name, x in steps.items()})
    return replay


def row(ring, replay, size, turns):
    batches = replay.batches(size)
    calls = {
        "batches": lambda _: jax.block_until_ready(next(batches)),
        "sample": lambda _: jax.block_until_ready(replay.sample(size)),
        "NumPy": lambda _: jax.block_until_ready(ring.sample(size)),
    }
    # Long turns, so that the few batches which are prefetched between them count for little.
    timings = take_turns(calls, turns, seconds=1.0)
    batches.close()
    speeds = [size * 8 * ring.frames[0].nbytes / x.median / 1e3 for x in timings.values()]
    return [str(size), *(f"{x:.2f}" for x in speeds), f"**{speeds[0] / speeds[2]:.2f}**"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=11, help="timings of each contender")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    frames = np.random.default_rng(0).integers(0, 256, (CAPACITY + 4, 84, 84), np.uint8)
    ring = NumPyRing(frames, jax.devices()[0])
    replay = host_replay(ring, jax.devices("cpu")[1])
    print(f"{hardware()}; jax {jax.__version__}, NumPy {np.__version__}\n")
    print("| batch size | `batches`, GB/s | `sample`, GB/s | NumPy ring, GB/s | times faster |")
    print("|--:|--:|--:|--:|--:|")
    for size in (32, 256):
        print(f"| {' | '.join(row(ring, replay, size, args.turns))} |", flush=True)


if __name__ == "__main__":
    main()
