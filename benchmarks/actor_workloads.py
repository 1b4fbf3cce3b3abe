"""The steps, the buffers and the table that the benchmarks of local and remote actors share."""

import importlib.metadata

import numpy as np
from timing import hardware

from jaxreplay import Buffer, Stateful

VECTOR, PIXELS = np.ones(17, np.float32), np.ones((4, 84, 84), np.uint8)


def step_of(obs, num_envs):
    """With Python's own numbers, as one Gymnasium env gives them, or arrays for many envs."""
    step = {"obs": obs, "action": 1, "reward": 1.0, "next_obs": obs.copy()}
    step |= {"terminated": False, "truncated": False}
    return {name: np.stack([x] * num_envs) for name, x in step.items()} if num_envs else step


def replay_and_envs(obs, capacity, num_actors, num_envs):
    """Returns an empty `Stateful`, and the `envs` of each actor's writer."""
    size = num_envs or 1
    buffer = Buffer(capacity, num_envs=num_actors * size)
    envs = [range(i * size, (i + 1) * size) if num_envs else i for i in range(num_actors)]
    return Stateful(buffer, buffer.init(step_of(obs, None))), envs


def print_table(peer, package, rows, measure):
    """`measure(*row)` returns the steps a second of jaxreplay and of the peer."""
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("jax", package))
    print(f"{hardware()}; {versions}\n")
    print(f"| workload | jaxreplay, steps/s | {peer}, steps/s | times faster |")
    print("|---|--:|--:|--:|")
    for name, row in rows.items():
        ours, theirs = measure(*row)
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | **{ours / theirs:.2f}** |", flush=True)
