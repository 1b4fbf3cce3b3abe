"""Pixels from replay in host memory, beside a NumPy ring. Nothing else should run meanwhile.

python benchmarks/host_replay.py

Batches go to the first accelerator if there is one, and otherwise to a second CPU device.
"""

import argparse
import collections
import functools
from concurrent.futures import ThreadPoolExecutor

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
        self.truncated = np.zeros(CAPACITY, bool)

    def sample(self, batch_size):
        t = self.random.integers(CAPACITY, size=batch_size)
        stack = t[:, None] + np.arange(4)
        batch = {
            "obs": self.frames[stack],
            "next_obs": self.frames[stack + 1],
            "action": self.action[t],
            "reward": self.reward[t],
            "terminated": self.terminated[t],
            "truncated": self.truncated[t],
            "discount": np.float32(DISCOUNT) * ~self.terminated[t],
            "t": t.astype(np.int32),
        }
        return jax.device_put(batch, self.device)

    def batches(self, batch_size):
        """Keeps two batches ahead in a thread, as `Stateful.batches` does."""
        with ThreadPoolExecutor(1) as thread:
            ahead = collections.deque(thread.submit(self.sample, batch_size) for _ in range(2))
            while True:
                batch = ahead.popleft().result()
                ahead.append(thread.submit(self.sample, batch_size))
                yield batch


def host_replay(ring, host):
    """A `Stateful` with the same steps."""
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(ring.frames, 4, 0), -1, 1)
    steps = {"obs": stacks[:-1], "next_obs": stacks[1:], "truncated": ring.truncated}
    steps |= {"action": ring.action, "reward": ring.reward, "terminated": ring.terminated}
    buffer = Buffer(CAPACITY, view=Transitions(discount=DISCOUNT), codecs={"obs": FrameStack(4)})
    state = buffer.init({name: x[0] for name, x in steps.items()}, device=host)
    # Like the ring's, its frames run on across episodes. Only sampling is timed.
    replay = Stateful(buffer, state, batch_device=ring.device, check_steps=False)
    for start in range(0, CAPACITY, 1000):
        replay.extend({name: x[start : start + 1000] for name, x in steps.items()})
    return replay


def build():
    """Both contenders, by name. Call this before JAX starts a backend."""
    jax.config.update("jax_num_cpu_devices", 2)
    frames = np.random.default_rng(0).integers(0, 256, (CAPACITY + 4, 84, 84), np.uint8)
    ring = NumPyRing(frames, jax.devices()[0])
    return {"jaxreplay": host_replay(ring, jax.devices("cpu")[1]), "NumPy ring": ring}


def time_delivery(contenders, method, size, turns):
    """Each contender's `Timing` for one batch, until it has arrived."""

    def delivering(replay):
        if method == "batches":
            draw = functools.partial(next, replay.batches(size))
        else:
            draw = functools.partial(replay.sample, size)
        return lambda _: jax.block_until_ready(draw())

    # Long turns, so that the few batches which are prefetched between them count for little.
    calls = {name: delivering(replay) for name, replay in contenders.items()}
    return take_turns(calls, turns, seconds=1.0)


def row(contenders, method, size, turns):
    timings = time_delivery(contenders, method, size, turns)
    ours, theirs = (size * 8 * 84 * 84 / x.median / 1e3 for x in timings.values())
    return f"| `{method}({size})` | {ours:.2f} | {theirs:.2f} | **{ours / theirs:.2f}** |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=11, help="timings of each contender")
    args = parser.parse_args()
    contenders = build()
    print(f"{hardware()}; jax {jax.__version__}, NumPy {np.__version__}\n")
    print("| call | jaxreplay, GB/s | NumPy ring, GB/s | times faster |")
    print("|---|--:|--:|--:|")
    for size in (32, 256):
        for method in ("sample", "batches"):
            print(row(contenders, method, size, args.turns), flush=True)


if __name__ == "__main__":
    main()
