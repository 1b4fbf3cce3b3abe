"""The buffers that the native kernel takes, and random arguments for them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import Buffer, Fields, Index, Prioritized, Sequences, Steps, Transitions, Uniform


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


FLAGS = {"terminated": spec(bool), "truncated": spec(bool)}
NO_NEXT_OBS = {"obs": spec("f4", 17), "action": spec("i4"), "reward": spec("f4"), **FLAGS}
USUAL = NO_NEXT_OBS | {"next_obs": spec("f4", 17)}
# A row of each length that the kernel copies in another way, and of each kind of dtype.
MIXED = USUAL | {
    "bytes": {str(n): spec("u1", n) for n in (0, 1, 3, 4, 5, 8, 31, 32, 33, 512, 513)},
    "kinds": (spec(jnp.bfloat16, 3), spec(jnp.float8_e4m3fn), spec("c8", 2), spec("f2"), None),
    "alive": spec(bool),
    "key": jax.eval_shape(jax.random.key, 0),
    "next_legal": spec(bool, 2, 3),
}
BRAX = {"obs": spec("f4"), "reward": spec("f4"), "done": spec("f4"), "timeout": spec("f4")}
BRAX_FIELDS = Fields(
    next_obs=None,
    terminated=lambda step: step["done"] * (1 - step["timeout"]),
    truncated=lambda step: step["timeout"],
)
DM_ENV = {
    "obs": spec("i2", 3),
    "next_obs": spec("i2", 3),
    "reward": spec("i4"),
    "gamma": spec("f4"),
}
DM_ENV_FIELDS = Fields(terminated=lambda step: step["gamma"] == 0, truncated=None, discount="gamma")
AGENTS = USUAL | {
    "reward": {"team": spec("f2"), "own": spec("f4", 3)},
    "terminated": spec("f4"),
    "truncated": spec("u1"),
}
PRIORITIES = np.float32([0, 1e-30, 0.25, 1, -3, 7.5, 40, np.nan, np.inf])


@dataclasses.dataclass
class KernelCase:
    view: Any
    sampler: Any = dataclasses.field(default_factory=Uniform)
    example: Any = dataclasses.field(default_factory=lambda: USUAL)
    fields: Fields = dataclasses.field(default_factory=Fields)
    num_envs: int | None = 3
    length: int = 7
    rows: int = 11  # Of an `extend`.
    batch_size: int = 13

    def buffer(self):
        parts = {"view": self.view, "sampler": self.sampler, "fields": self.fields}
        return Buffer(self.length * (self.num_envs or 1), num_envs=self.num_envs, **parts)

    def steps(self, random, *lead):
        """Random steps with leading shape `lead + [E]`, and options for them."""
        lead += (self.num_envs,) if self.num_envs else ()
        ends, kept = random.choice([0, 0.05, 0.3]), random.choice([1, 0.8, 0.3])

        def values(keys, leaf):
            name, shape = jax.tree_util.keystr(keys)[2:-2], lead + leaf.shape
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(random.integers(0, 2**32, (*shape, 2), np.uint32))
            if name in (*FLAGS, "done", "timeout"):
                return (random.random(shape) < ends).astype(leaf.dtype)
            if name == "gamma":
                return np.float32(
                    random.choice([1, -1, 0.5], shape) * (random.random(shape) > ends)
                )
            found = random.integers(0, 2 if leaf.dtype == bool else 200, shape)
            return (found / 8 if jnp.issubdtype(leaf.dtype, jnp.inexact) else found).astype(
                leaf.dtype
            )

        steps = jax.tree_util.tree_map_with_path(values, self.example)
        mask, truncate = random.random(lead) < kept, random.random(lead) < ends / 2
        if self.example is DM_ENV:  # Padding looks like a last step, but ends no episode.
            is_zero = ~mask & (random.random(lead) < 0.5)
            steps = jax.tree.map(lambda x: (x.T * ~is_zero.T).T, steps)
        priority = random.choice(PRIORITIES, lead) * random.random(lead, np.float32)
        return steps, {"mask": mask, "truncate": truncate, "priority": priority}

    def update(self, random, end):
        """The arguments of `update_priorities`, with repeats and rows that name no step."""
        env = random.integers(-2, len(end) + 1, self.batch_size)
        t = end[env.clip(0, len(end) - 1)] - random.integers(-1, self.length + 2, self.batch_size)
        priority = random.choice(PRIORITIES, self.batch_size) * random.random(self.batch_size, "f4")
        return Index(env, t), priority


PER = Prioritized(0.6, beta=0.7)
BY_STEP = Fields(next_obs=None)
CASES = {
    "3-step": KernelCase(Transitions(3, discount=0.9), PER),
    "no-next-obs": KernelCase(Transitions(2, next_fields="action"), PER, NO_NEXT_OBS, BY_STEP),
    "sequences": KernelCase(Sequences(3, before=2, stride=2), PER, length=40, rows=9),
    "stacks": KernelCase(Transitions(2, history=4), PER, NO_NEXT_OBS, BY_STEP, length=9),
    "edge-stacks": KernelCase(
        Transitions(3, history=3, fill="edge", last_fields="obs", next_fields=("next_obs", "obs")),
        example=USUAL | dict.fromkeys(("obs", "next_obs"), MIXED["kinds"] + (spec("f4"),)),
    ),
    "long-frames": KernelCase(
        Transitions(history=3), example=NO_NEXT_OBS | {"obs": spec("u1", 301)}, fields=BY_STEP
    ),
    "one-frame": KernelCase(Transitions(history=1, next_fields="next_obs"), PER),
    "1-step": KernelCase(Transitions(1), num_envs=None, length=1),
    "bare-array": KernelCase(Steps(), Prioritized(0.0), spec("f4", 2), num_envs=None),
    "steps": KernelCase(Steps(), example=MIXED),
    "mixed": KernelCase(
        Transitions(4, last_fields="action", next_fields=("key", "truncated")), example=MIXED
    ),
    "brax": KernelCase(Transitions(3), example=BRAX, fields=BRAX_FIELDS),
    "pairs": KernelCase(Transitions(1), example=NO_NEXT_OBS, fields=BY_STEP, length=2),
    "zero-mass": KernelCase(Transitions(2), Prioritized(1.0, eps=0.0), NO_NEXT_OBS, BY_STEP),
    "dm-env": KernelCase(
        Transitions(3), Prioritized(1.0, eps=0.0, initial=2.5), DM_ENV, DM_ENV_FIELDS
    ),
    "agents": KernelCase(Transitions(2, discount=0.5), example=AGENTS),
    "long-window": KernelCase(Transitions(40), PER, length=40, rows=37),
    "whole-ring": KernelCase(Sequences(7, start_fields="action"), example=MIXED),
    "gaps": KernelCase(
        Sequences(2, stride=3, before=1), example={"x": spec("i4"), "done": spec(bool)}
    ),
    "one-level": KernelCase(Steps(), PER, num_envs=5, length=100, rows=70),
    "deep-tree": KernelCase(Transitions(3), PER, num_envs=2500, length=30, batch_size=3001),
    "threads": KernelCase(Transitions(2), PER, NO_NEXT_OBS, BY_STEP, length=99, batch_size=17001),
    "long-rows": KernelCase(Sequences(2), PER, {"x": spec("u1", 9001)}, rows=3, batch_size=83),
    "many-envs": KernelCase(Transitions(3), num_envs=777, batch_size=600),
}
