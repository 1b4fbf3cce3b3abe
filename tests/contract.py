"""Drives a buffer and the list model with the same random calls, and compares them after each."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from helpers import fast_forward, rows, stack
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from list_model import ListModel

import jaxreplay

STACK = 3
EXTEND_ROWS = 11  # More than any ring here holds.
UPDATE_ROWS = 4


def goal_reward(achieved, desired):
    return -abs(achieved - desired) / 4


def reward_with_info(achieved, desired, id):
    return goal_reward(achieved, desired) + 1.0 * (id % 2 == 0).astype(np.float32)


def is_reached(achieved, desired, id):
    return (achieved == desired) | (id % 7 == 0)


VIEWS = {
    "steps": {"kind": "Steps"},
    "1-step": {"kind": "Transitions", "n_step": 1, "discount": 0.5},
    "3-step": {"kind": "Transitions", "n_step": 3, "discount": 0.9, "last_fields": ("id",)},
    "sarsa": {"kind": "Transitions", "n_step": 2, "discount": 0.9, "next_fields": ("id", "obs")},
    "stacks": {"kind": "Transitions", "n_step": 3, "discount": 0.9, "history": 3},
    "edge-stacks": {
        "kind": "Transitions",
        "n_step": 2,
        "discount": 0.9,
        "history": 4,
        "fill": "edge",
        "next_fields": ("obs",),
    },
    "cross": {"kind": "Sequences", "length": 3},
    "cross-stride": {"kind": "Sequences", "length": 4, "stride": 3, "start_fields": ("memory",)},
    "cross-gaps": {"kind": "Sequences", "length": 2, "stride": 3},
    "pad": {"kind": "Sequences", "length": 3, "boundary": "pad"},
    "pad-stride": {
        "kind": "Sequences",
        "length": 3,
        "stride": 2,
        "boundary": "pad",
        "start_fields": ("memory",),
    },
    "drop": {"kind": "Sequences", "length": 2, "boundary": "drop"},
    "drop-stride": {"kind": "Sequences", "length": 3, "stride": 2, "boundary": "drop"},
    "cross-history": {"kind": "Sequences", "length": 2, "before": 2, "stride": 2},
    "pad-history": {
        "kind": "Sequences",
        "length": 2,
        "before": 3,
        "boundary": "pad",
        "fill": "edge",
    },
    "drop-history": {"kind": "Sequences", "length": 1, "before": 1, "boundary": "drop"},
    "episodes": {"kind": "Episodes", "max_length": 4},
    "future": {
        "kind": "Hindsight",
        "reward_fn": goal_reward,
        "horizon": 4,
        "n_step": 2,
        "discount": 0.9,
        "next_fields": ("obs",),
    },
    "final": {
        "kind": "Hindsight",
        "reward_fn": goal_reward,
        "horizon": 3,
        "strategy": "final",
        "ratio": 1.0,
        "discount": 0.9,
    },
    "reached": {
        "kind": "Hindsight",
        "reward_fn": reward_with_info,
        "horizon": 3,
        "strategy": "episode",
        "terminated_fn": is_reached,
        "info_fields": ("id",),
        "n_step": 3,
        "discount": 0.9,
        "next_fields": ("obs",),
    },
}

SAMPLERS = {
    "uniform": None,
    "max": {"alpha": 0.7},
    "recent": {"half_life": 1.5},
    "fixed": {"alpha": 1.0, "eps": 0.0, "initial": 2.5, "stratified": True},
    "return": {
        "alpha": 0.5,
        "initial": {"n_step": 2, "discount": 0.5, "scale": 2.0, "exponent": 1.5},
    },
}

_PIXELS = ("obs", "pixels")
_FLIP = jaxreplay.Codec(lambda x: {"flipped": ~x}, lambda x: ~x["flipped"])


def _enlarged(times):
    """Makes each two-pixel frame a 16x16 picture, whose numbers go up in steps of `times`."""
    ramp = (np.arange(256).reshape(1, 16, 16) * times).astype(np.uint8)
    return jaxreplay.Codec(
        lambda x: jnp.tile(x[:, None], (1, 16, 8)) + ramp, lambda x: x[:, 0, :2] - ramp[:, 0, :2]
    )


def _compressed(times, ratio):
    return {_PIXELS: (jaxreplay.FrameStack(STACK), _enlarged(times), jaxreplay.Compressed(ratio))}


_FRAMES = {"num_frames": STACK, "part": lambda obs: obs["pixels"]}

# Each with what the model must know to work out when steps leave early. All are lossless here.
CODECS = {
    "plain": (None, None),
    "frames": (
        {_PIXELS: jaxreplay.FrameStack(STACK)},
        _FRAMES | {"episode_length": 100},
    ),
    "shared": (
        {"obs": jaxreplay.SharedNext(), "memory": jaxreplay.Cast(jnp.bfloat16)},
        {"num_frames": 1, "part": lambda obs: obs, "episode_length": 100},
    ),
    "chain": (
        {
            _PIXELS: (
                jaxreplay.Cast(jnp.int16),
                jaxreplay.FrameStack(STACK, episode_length=3),
                _FLIP,
            ),
            "reward": jaxreplay.Cast(jnp.float16),
            "id": _FLIP,
        },
        _FRAMES | {"episode_length": 3},
    ),
    "compressed": (_compressed(0, 1), _FRAMES | {"episode_length": 100}),
    # Few tiles repeat. How many depends on their hashes, so the model is told what leaves early.
    "squeezed": (_compressed(1, 1.5), _FRAMES | {"episode_length": 100, "sure_to_stay": 1}),
    "cast": ({"obs": jaxreplay.Cast(jnp.float16), "memory": jaxreplay.Cast(jnp.int8)}, None),
}


def _brax_fields(step):
    timed_out = step["truncated"] & ~step["terminated"]
    return {
        "done": np.float32(step["terminated"] | step["truncated"]),
        "info": {"truncation": np.float32(timed_out), "log_prob": -np.float32(step["id"])},
    }


def _signed_discount(step):
    return {"gamma": np.float32([1, -1, 0.5, 0, -0.25][step["id"] % 5])}


def _agents_fields(step):
    dead = np.array([step["terminated"] | (step["id"] % 2 == 0), step["terminated"]])
    return {"dead": dead} | _signed_discount(step)


# Ways to lay out a step. Each has its `Fields`, the fields that it adds to the standard ones, and
# what the model must know: those that it leaves out, and those that are read where the flags are.
STYLES = {
    "standard": (jaxreplay.Fields(), lambda step: {}, {}),
    "brax": (
        jaxreplay.Fields(
            next_obs=None,
            terminated=lambda step: step["done"] * (1 - step["info"]["truncation"]),
            truncated=lambda step: step["info"]["truncation"],
        ),
        _brax_fields,
        {
            "unseen": ("next_obs", "terminated", "truncated"),
            "with_flags": (("done", None), ("info", "truncation")),
        },
    ),
    "agents": (
        jaxreplay.Fields(terminated=lambda step: step["dead"].all(), discount="gamma"),
        _agents_fields,
        {"unseen": ("terminated",), "with_flags": (("dead", None),), "discount": "gamma"},
    ),
    "board": (
        jaxreplay.Fields(next_obs=None, discount="gamma"),
        _signed_discount,
        {"unseen": ("next_obs",), "discount": "gamma"},
    ),
}


def build_view(view):
    return getattr(jaxreplay, view["kind"])(**{k: v for k, v in view.items() if k != "kind"})


@dataclasses.dataclass(frozen=True)
class Case:
    view: str
    sampler: str
    codecs: str = "plain"
    num_envs: int | None = 2
    length: int = 7
    overwrite: bool = True
    style: str = "standard"

    def __str__(self):
        queue = "" if self.overwrite else "-queue"
        size = f"{self.num_envs}x{self.length}"
        style = "" if self.style == "standard" else f"-{self.style}"
        return f"{self.view}-{self.sampler}-{self.codecs}-{size}{queue}{style}"

    def example(self):
        _, extras, facts = STYLES[self.style]
        step = EXAMPLE | extras(EXAMPLE)
        return {name: x for name, x in step.items() if name not in facts.get("unseen", ())}

    def buffer(self):
        sampler = SAMPLERS[self.sampler]
        if sampler and isinstance(sampler.get("initial"), dict):
            sampler = sampler | {"initial": jaxreplay.ReturnPriority(**sampler["initial"])}
        kind = jaxreplay.Recent if self.sampler == "recent" else jaxreplay.Prioritized
        return jaxreplay.Buffer(
            self.length * (self.num_envs or 1),
            num_envs=self.num_envs,
            view=build_view(VIEWS[self.view]),
            sampler=kind(**sampler) if sampler else jaxreplay.Uniform(),
            codecs=CODECS[self.codecs][0],
            fields=STYLES[self.style][0],
            overwrite=self.overwrite,
        )


class Actor:
    """Makes steps whose observations mostly continue each other, as a frame-stacking env's do."""

    def __init__(self, ids):
        self.ids, self.obs = ids, None

    def observation(self, frames):
        fresh = [np.array([next(self.ids) % 256, 7], np.uint8) for _ in range(STACK - len(frames))]
        return {
            "pixels": np.stack([*frames, *fresh]),
            "achieved_goal": np.float32(next(self.ids) % 256),
            "desired_goal": np.float32(-1),
        }

    def step(self, end, continuity):
        obs = self.observation([]) if self.obs is None or continuity == "jumps" else self.obs
        next_obs = self.observation([] if continuity == "scrambled" else obs["pixels"][1:])
        self.obs = None if end else next_obs
        number = next(self.ids)
        return {
            "id": np.int32(number),
            "obs": obs,
            "next_obs": next_obs,
            "reward": np.float32((number % 11 - 4) / 4),
            "memory": np.float32([number % 100, -3]),
            "terminated": np.bool_("T" in end),
            "truncated": np.bool_("X" in end),
        }


EXAMPLE = Actor(itertools.count()).step("", "continues")

PRIORITIES = [0.0, 0.25, 1.0, -3.0, 7.5, 40.0, math.nan, math.inf]

# Hypothesis picks the calls, and how often each kind of event occurs in them. A seed fills in
# the rest, since drawing each of the thousands of flags would leave time for few examples.
CALLS = st.lists(
    st.fixed_dictionaries(
        {
            "name": st.sampled_from(
                [
                    *["extend", "add", "add", "add", "update", "pop", "truncate", "write_back"] * 2,
                    *["refresh", "clear"],
                ]
            ),
            "seed": st.integers(0, 999),
            "kept": st.sampled_from([0.8, 1.0, 0.3]),
            "ends": st.sampled_from([0.2, 0.0, 0.6]),
            "breaks": st.sampled_from([0.0, 0.1, 0.8]),
            "options": st.booleans(),
        }
    ),
    min_size=12,
    max_size=24,
)
ORIGINS = st.sampled_from([0, 2**31 - 5, 2**32 - 5, 5 * 2**32 - 9])
QUICK = settings(
    max_examples=12,
    # Shrinking a failure takes five minutes for each case. Add `Phase.shrink` while you debug one.
    phases=[Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def with_mass_rule(buffer, alpha, eps):
    """The same buffer, plain or sharded, with other float settings in any `Prioritized`."""
    settings = {".alpha": float(alpha), ".eps": float(eps)}
    return jax.tree_util.tree_map_with_path(lambda keys, x: settings.get(str(keys[-1]), x), buffer)


def on_host(batch):
    """As `jax.device_get`, which takes several times as long for small arrays."""
    return jax.tree.map(np.asarray, batch)


def mismatch(expected, found):
    """Describes the first difference between two pytrees, if there is one."""
    if isinstance(expected, dict):
        if not isinstance(found, dict) or expected.keys() != found.keys():
            return f": expected {expected}, found {found}"
        each = ((name, mismatch(expected[name], found[name])) for name in expected)
        return next((f".{name}{text}" for name, text in each if text), None)
    if expected is None or found is None:
        agrees = expected is found
    elif np.shape(expected) != found.shape:
        agrees = False
    elif np.asarray(expected).tolist() == found.tolist():  # Most are, and this is quick.
        agrees = True
    else:
        may_be_rounded = found.dtype.kind == "f" and np.isfinite(found).all()
        agrees = may_be_rounded and (abs(found - expected) <= 1e-5 * (1 + abs(found))).all()
    return None if agrees else f": expected {expected}, found {found}"


class Harness:
    """One buffer beside one model. Indices are the model's, plus `origin` for the buffer."""

    def __init__(self, case, origin=0, buffer=None):
        self.case, self.origin = case, origin
        self.buffer = buffer or case.buffer()
        self.first_episode = origin and 2**29 - 2
        self.state = fast_forward(self.buffer.init(case.example()), origin, self.first_episode)
        self.num_envs = case.num_envs or 1
        parts = VIEWS[case.view], SAMPLERS[case.sampler], CODECS[case.codecs][1]
        _, self.extras, style = STYLES[case.style]
        self.model = ListModel(case.length, self.num_envs, *parts, case.overwrite, origin, style)
        ids = itertools.count(1)
        self.actors = [Actor(ids) for _ in range(self.num_envs)]

    def run(self, calls):
        self.check(0)
        for call in calls:
            self.call(call)
            self.check(call["seed"])

    def call(self, call):
        getattr(self, call["name"])(np.random.default_rng(call["seed"]), call)
        if "sure_to_stay" in (self.model.sharing or {}):
            oldest = np.ravel(self.buffer.span(self.state)[0]).astype(np.int64)
            self.model.evict_early((oldest - self.origin) % 2**32)

    def index(self, pairs):
        env, t = np.array(pairs).T
        return jaxreplay.Index(env, t + self.origin)

    def pairs(self, batch):
        t = (batch.index.t.astype(np.int64) - self.origin) % 2**32
        return list(zip(batch.index.env.tolist(), t.tolist(), strict=True))

    def per_env(self, tree):
        return tree if self.case.num_envs else rows(tree, 0)

    # Calls.

    def row(self, random, call):
        """Adds one row to the model, and gives the arguments that do the same to the buffer."""
        size, options = self.num_envs, call["options"]
        steps = [
            actor.step(
                random.choice(["T", "X", "TX"]) if random.random() < call["ends"] else "",
                random.choice(["jumps", "scrambled"]) if random.random() < call["breaks"] else "",
            )
            for actor in self.actors
        ]
        mask = random.random(size) < (call["kept"] if options else 1)
        for step in itertools.compress(steps, ~mask) if call.get("skips_no_end") else ():
            step.update(terminated=np.False_, truncated=np.False_)
        steps = [step | self.extras(step) for step in steps]
        truncate = random.random(size) < call["ends"] / 2 * options
        priority = random.choice(PRIORITIES, size)
        self.model.add(steps, mask, truncate, priority if options else None)
        given = {"mask": mask, "truncate": truncate, "priority": priority} if options else {}
        return self.per_env((stack(list(map(self.model.seen, steps))), given))

    def add(self, random, call):
        step, options = self.row(random, call)
        self.state = self.buffer.add(self.state, step, **options)

    def extend(self, random, call):
        steps, options = stack(
            [self.row(random, call | {"options": True}) for _ in range(EXTEND_ROWS)]
        )
        self.state = self.buffer.extend(self.state, steps, **options)

    def truncate(self, random, call):
        mask = random.random(self.num_envs) < call["kept"]
        self.model.truncate(mask)
        self.state = self.buffer.truncate(self.state, self.per_env(mask))

    def clear(self, random, call):
        mask = random.random(self.num_envs) < 0.5
        self.model.clear(mask)
        self.state = self.buffer.clear(self.state, self.per_env(mask))

    def refresh(self, random, call):
        alpha, eps = random.choice([0.0, 0.4, 0.7, 1.0]), random.choice([0.0, 1e-6, 0.1])
        self.model.refresh_priorities(alpha, eps)
        self.state = with_mass_rule(self.buffer, alpha, eps).refresh_priorities(self.state)

    def some_steps(self, random):
        """Mostly stored steps, some twice, among stale, future and invalid ones."""
        envs = random.choice([-1, self.num_envs, *list(range(self.num_envs)) * 6], UPDATE_ROWS)
        ages = random.choice([0, 1, 1, 2, *range(self.case.length + 2)], UPDATE_ROWS)
        ends = [len(self.model.envs[e % self.num_envs].steps) for e in envs]
        pairs = list(zip(envs.tolist(), (ends - ages).tolist(), strict=True))
        return pairs[:-1] + pairs[:1] if random.random() < 0.5 else pairs

    def update(self, random, call):
        pairs, priority = self.some_steps(random), random.choice(PRIORITIES, UPDATE_ROWS)
        mask = random.random(UPDATE_ROWS) < 0.85
        self.model.update(pairs, priority, mask)
        self.state = self.buffer.update_priorities(
            self.state, self.index(pairs), priority, mask=mask
        )

    def write_back(self, random, call):
        pairs, mask = self.some_steps(random), random.random(UPDATE_ROWS) < 0.85
        values = random.integers(-99, 99, (UPDATE_ROWS, 3, 2)).astype(np.float32)
        self.model.write_back(pairs, "memory", values, mask)
        self.state = self.buffer.write_back(
            self.state, self.index(pairs), {"memory": values}, mask=mask
        )

    def pop(self, random, call):
        for _ in range(random.integers(1, 5)):
            popped = self.model.pop()
            self.state, batch = self.buffer.pop(self.state)
            batch = on_host(batch)
            assert batch.valid.tolist() == [item is not None for item in popped]
            items = dict(filter(None, popped))
            self.check_rows(batch, lambda *pair, items=items: [items[pair]])

    # Comparisons.

    def check_rows(self, batch, possible_forms, *per_row):
        """Each valid row is one of its possible forms, and each other row is blank."""
        general = ("index", "valid", "probability", "weight", "_before")
        parts = {k: v for k, v in vars(batch).items() if k not in general and v is not None}
        parts["episode"] = parts["episode"] - self.first_episode * batch.valid
        for row, pair in enumerate(self.pairs(batch)):
            if batch.valid[row]:
                found = rows(parts, row)
                forms = possible_forms(*pair, *(values[row] for values in per_row))
                agrees = any(mismatch(form, found) is None for form in forms)
                assert agrees, f"item {pair}{mismatch(forms[0], found)}"
        blank = rows(batch, ~batch.valid)
        assert (blank.index.env == -1).all()
        assert not any(
            leaf.any() for leaf in jax.tree.leaves(dataclasses.replace(blank, index=None))
        )

    def valid_pairs(self, batch):
        return list(itertools.compress(self.pairs(batch), batch.valid))

    def chances(self, masses=None):
        masses = self.model.masses() if masses is None else masses
        return {item: mass / (sum(masses.values()) or 1) for item, mass in masses.items()}

    def check_chances(self, batch, chances, beta):
        expected = np.array([chances[pair] for pair in self.valid_pairs(batch)])
        np.testing.assert_allclose(batch.probability[batch.valid], expected, rtol=1e-5)
        weight = (len(chances) * expected) ** -beta if beta else np.ones_like(expected)
        np.testing.assert_allclose(batch.weight[batch.valid], weight / weight.max(initial=0), 1e-5)

    def nearby(self):
        return [
            (e, len(env.steps) - age)
            for e, env in enumerate(self.model.envs)
            for age in range(self.case.length + 2)
        ]

    def check(self, seed):
        self.check_counts()
        self.check_get()
        self.check_draws(jax.random.key(seed))

    def check_counts(self):
        model = self.model
        assert {k: int(v) for k, v in self.buffer.stats(self.state).items()} == model.counts | {
            "num_items": len(model.drawable()),
            "num_steps": sum(len(env.steps) - env.oldest for env in model.envs),
        }
        span = np.array([(env.oldest, len(env.steps)) for env in model.envs]) + self.origin
        found = np.stack(self.buffer.span(self.state), -1)
        assert found.tolist() == self.per_env(span.astype(np.int32)).tolist()

    def check_get(self):
        batch = on_host(self.buffer.get(self.state, self.index(self.nearby())))
        assert sorted(self.valid_pairs(batch)) == self.model.drawable()
        self.check_rows(batch, lambda *pair: [self.model.item(*pair)])
        self.check_chances(batch, self.chances(), beta=0)

    def check_draws(self, key):
        chances, size = self.chances(), self.buffer.capacity + 1
        possible = [item for item, chance in chances.items() if chance > 0]
        beta = 0.5 if SAMPLERS[self.case.sampler] else 0

        drawn = on_host(self.buffer.sample(self.state, key, 6, beta=0.5))
        assert drawn.valid.tolist() == [bool(possible)] * 6
        assert set(self.valid_pairs(drawn)) <= set(possible)
        self.check_rows(drawn, self.model.possible_draws)
        self.check_chances(drawn, chances, beta)

        distinct = on_host(self.buffer.sample(self.state, key, size, beta=0.5, replace=False))
        assert distinct.valid.tolist() == [row < len(possible) for row in range(size)]
        assert sorted(self.valid_pairs(distinct)) == possible
        self.check_chances(distinct, chances, beta)

    def check_episode_spans(self):
        pairs = [*self.nearby(), (-1, 0), (self.num_envs, 0)]
        first, last, ended = on_host(self.buffer.episode_span(self.state, self.index(pairs)))
        for row, pair in enumerate(pairs):
            if (expected := self.model.episode_span(*pair)) is None:
                assert (last[row] < first[row], ended[row]) == (True, False)
            else:
                times = ((int(t[row]) - self.origin) % 2**32 for t in (first, last))
                assert (*times, ended[row]) == expected

    def check_newest(self, key, last):
        expected, size = self.model.newest(last), (self.case.length + 1) * self.num_envs
        batch = on_host(self.buffer.sample(self.state, key, size, replace=False, last=last))
        assert sorted(self.valid_pairs(batch)) == sorted(expected)
        self.check_rows(batch, self.model.possible_draws)
        self.check_chances(batch, self.chances(dict.fromkeys(expected, 1)), beta=1)

    def check_envs(self, key, seed):
        """Rows of named envs, with and without replacement, among the newest few items."""
        random, size = np.random.default_rng(seed), (self.case.length + 1) * self.num_envs
        for replace, last in [(True, None), (False, random.integers(1, 9))]:
            envs, items = random.integers(0, self.num_envs, size), self.model.newest(last)
            options = {"env": envs, "replace": replace, "last": last, "beta": 0.5}
            batch = on_host(self.buffer.sample(self.state, key, size, **options))
            counts = [sum(e == env for e, _ in items) for env in envs]
            earlier = [0 if replace else (envs[:row] == env).sum() for row, env in enumerate(envs)]
            assert batch.valid.tolist() == np.less(earlier, counts).tolist()
            assert (batch.index.env == envs)[batch.valid].all()
            assert replace or len(set(self.valid_pairs(batch))) == batch.valid.sum()
            self.check_rows(batch, self.model.possible_draws)
            chances = {(e, t): (envs == e).mean() / sum(f == e for f, _ in items) for e, t in items}
            self.check_chances(batch, chances, beta=0.5)

    def check_n_step(self, key, seed):
        """Another `n_step` for each row changes what is read, and not what is drawn."""
        if self.model.view["kind"] not in ("Transitions", "Hindsight"):
            return
        buffer, model, index = self.buffer, self.model, self.index(self.nearby())
        random, size = np.random.default_rng(seed), 4 * self.num_envs
        n_step = random.integers(0, model.view.get("n_step", 1), len(index.t)) + 1
        batch = on_host(buffer.get(self.state, index, n_step=n_step))
        assert sorted(self.valid_pairs(batch)) == model.drawable()
        self.check_rows(batch, lambda e, t, n: [model.item(e, t, n_step=n)], n_step)
        batch = on_host(buffer.sample(self.state, key, size, n_step=n_step[:size]))
        assert batch.valid.any() == any(model.masses().values())
        self.check_rows(batch, model.possible_draws, n_step)
        self.check_chances(dataclasses.replace(batch, weight=1.0 * batch.valid), self.chances(), 0)

    def check_epoch(self, key):
        batches = [
            on_host(self.buffer.epoch(self.state, key, 4, i))
            for i in range(self.case.length * self.num_envs // 4 + 2)
        ]
        for batch in batches:
            self.check_rows(batch, self.model.possible_draws)
        assert (
            sorted(p for batch in batches for p in self.valid_pairs(batch)) == self.model.drawable()
        )

    def check_get_through(self, view):
        model = self.model
        expected = {}
        for row, (e, t) in enumerate(self.nearby()):
            if model.is_stored(e, t):
                start = model.envs[e].episode_start(t) if view["kind"] == "Episodes" else t
                if model.is_stored(e, start) and isinstance(
                    model.window(model.envs[e], start, view), list
                ):
                    expected[row] = (e, start)
        batch = self.buffer.get(self.state, self.index(self.nearby()), view=build_view(view))
        batch = on_host(batch)
        assert np.flatnonzero(batch.valid).tolist() == list(expected)
        assert self.valid_pairs(batch) == list(expected.values())
        assert not batch.probability.any()
        self.check_rows(batch, lambda *pair: [model.item(*pair, view)])
