"""An error's or a warning's advice, when followed, gives the result that was meant."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, episodes, everything, filled, index, stack, step

from jaxreplay import (
    Archive,
    Buffer,
    Cast,
    Codec,
    Episodes,
    Fields,
    FrameStack,
    Hindsight,
    Index,
    Mixture,
    Prioritized,
    ReturnPriority,
    Sequences,
    Sharded,
    SharedNext,
    Stateful,
    Transitions,
    datasets,
    restore,
    save,
)

PATH = [step(1, reward=1), step(2, reward=2, end="X")]
PIXELS = np.arange(2 * 5 * 4).reshape(2, 5, 4)
TABLE = {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "reward": [1, 1, 1], "terminated": [0, 0, 1]}


def items(steps=PATH, field="obs", capacity=8, **options):
    buffer = Buffer(capacity, **options)
    return everything(buffer, filled(buffer, steps)).data[field].tolist()


def discounts(steps, **options):
    buffer = Buffer(8, view=Transitions(discount=0.5), **options)
    return everything(buffer, filled(buffer, steps)).discount.tolist()


def without(*names, **more):
    return [{k: v for k, v in each.items() if k not in names} | more for each in PATH]


def added(example, value, method="add", **options):
    buffer = Buffer(8, **options)
    state = getattr(buffer, method)(buffer.init({"x": example}), {"x": value})
    return everything(buffer, state).data["x"].tolist()


def called(call, steps=PATH, **options):
    buffer = Buffer(8, **options)
    return call(buffer, filled(buffer, steps))


def read(t, view, field="obs", **options):
    return called(lambda b, s: b.get(s, index(t), view=view).data[field].tolist(), **options)


def drawn(key=KEY, size=2, **options):
    return called(lambda b, s: sorted(b.sample(s, key, size, replace=False, **options).index.t))


def rewritten(values, **options):
    def rewrite(buffer, state):
        state = buffer.write_back(state, index([0]), values)
        return everything(buffer, state).data[next(iter(values))].tolist()

    return called(rewrite, **options)


def chances(priority):
    def update(buffer, state):
        return everything(buffer, buffer.update_priorities(state, index([0]), priority))

    return called(update, sampler=Prioritized(1.0, eps=0.0)).probability.tolist()


def mixed(second=None, shares=None):
    buffers = {"a": Buffer(8), "b": second or Buffer(8)}
    states = {name: filled(buffer, PATH[:1]) for name, buffer in buffers.items()}
    return sorted(Mixture(buffers, shares).sample(states, KEY, 2, replace=False).index.source)


def sharded(num_envs=2, batch_size=2, axis="x"):
    buffer = Sharded(Buffer(8, num_envs=num_envs), jax.make_mesh((2,), ("x",)), axis)
    state = buffer.add(buffer.init(0), np.full(num_envs, 7))
    return buffer.sample(state, KEY, batch_size).data.tolist()


def goals(reward_fn, desired):
    obs = {"achieved_goal": np.zeros(2), "desired_goal": desired}
    view = Hindsight(reward_fn, horizon=2, ratio=1.0)
    return items([PATH[1] | {"obs": obs, "next_obs": obs}], "reward", view=view)


def loaded(field, *dropped, more=None, **options):
    table = {name: column for name, column in TABLE.items() if name not in dropped} | (more or {})
    return datasets.load(table, **options)[field].tolist()


def stacked(state, pick):
    return Buffer(8).num_items(pick(stack([state, state])))


BRAX = [each | {"done": each["truncated"], "truncation": each["truncated"]} for each in PATH]
BRAX = [{k: v for k, v in each.items() if k not in ("terminated", "truncated")} for each in BRAX]
NESTED = [{"obs": {"a": np.ones(2), "b": 0}}]
TWO_ACTIONS = {"act": [7, 8, 9], "actions": [0, 0, 0]}
ROLLOUT = np.arange(6).reshape(2, 3)

# The advice, the mistake, the same with the advice followed, and the right result.
ADVICE = [
    ("use `swapaxes\\(0, 1\\)`", lambda: added(0, ROLLOUT, "extend", num_envs=2),
     lambda: added(0, ROLLOUT.swapaxes(0, 1), "extend", num_envs=2), [0, 1, 2, 3, 4, 5]),
    ("with `transpose`", lambda: added(ROLLOUT, ROLLOUT.T),
     lambda: added(ROLLOUT, ROLLOUT.T.transpose()), [[[0, 1, 2], [3, 4, 5]]]),
    ("axes of size 1 with `reshape`", lambda: added(0, np.array([7])),
     lambda: added(0, np.array([7]).reshape(())), [7]),
    ("use `jnp.broadcast_to`", lambda: added(0, 7, num_envs=2),
     lambda: added(0, jnp.broadcast_to(7, 2), num_envs=2), [7, 7]),
    ("Use `add`", lambda: added(0, 7, "extend"), lambda: added(0, 7), [7]),
    ("give the example that dtype", lambda: added(0, 1.5), lambda: added(0.0, 1.5), [1.5]),
    ("Convert it with `.astype`", lambda: added(np.uint8(0), np.int32(7)),
     lambda: added(np.uint8(0), np.int32(7).astype(np.uint8)), [7]),
    ("wider dtype in the example", lambda: added(np.uint8(0), 300), lambda: added(0, 300), [300]),
    ("wider dtype in the example", lambda: added(np.float16(0), 10**5),
     lambda: added(0.0, 10**5), [1e5]),
    ("saturating, use `Cast`", lambda: added(np.float16(0), 10**5),
     lambda: added(0, 10**5, codecs={"x": Cast(np.float16)}), [65504]),
    ("Convert it to a numeric array", lambda: added(0, "7"), lambda: added(0, int("7")), [7]),
    ("Pass its absolute value", lambda: chances([3j]), lambda: chances([abs(3j)]), [0.75, 0.25]),
    ("Raise `capacity` to at least 2", lambda: items(capacity=1, view=Sequences(2)),
     lambda: items(capacity=2, view=Sequences(2)), [[1, 2]]),
    ("a view, such as `Transitions\\(3\\)`", lambda: items(view=Transitions),
     lambda: items(field="next_obs", view=Transitions(3)), [3, 3]),
    ("`Fields\\(truncated=None\\)`", lambda: discounts(without("truncated")),
     lambda: discounts(without("truncated"), fields=Fields(truncated=None)), [0.5, 0.5]),
    ("`fields=Fields\\(reward=", lambda: items(without("reward", pay=1.0), view=Transitions(2)),
     lambda: items(without("reward", pay=1.0), "pay", view=Transitions(2, discount=0.5),
                   fields=Fields(reward="pay")), [1.5, 1]),
    ("pass None for a flag", lambda: Fields(terminated="done", truncated="done"),
     lambda: discounts(without("terminated", "truncated", done=True),
                       fields=Fields(terminated="done", truncated=None)), [0, 0]),
    (re.escape('`terminated=lambda step: (step["done"] != 0) & (step["truncation"] == 0)`'),
     lambda: discounts(BRAX, fields=Fields(terminated="done", truncated="truncation")),
     lambda: discounts(BRAX, fields=Fields(
         terminated=lambda step: (step["done"] != 0) & (step["truncation"] == 0),
         truncated="truncation")), [0.5, 0.5]),
    ("under a second name", lambda: items(view=Transitions(2, last_fields="reward")),
     lambda: items([s | {"r": s["reward"]} for s in PATH], "r",
                   view=Transitions(2, last_fields="r")), [2, 2]),
    ("Did you mean `obs`", lambda: items(view=Transitions(2, last_fields="obz")),
     lambda: items(view=Transitions(2, last_fields="obs")), [2, 2]),
    ("Remove it from `start_fields`", lambda: items(view=Sequences(2, start_fields="reward")),
     lambda: items(field="reward", view=Sequences(2)), [[1, 2]]),
    ("Lower its `n_step`", lambda: items(sampler=Prioritized(initial=ReturnPriority(2))),
     lambda: items(sampler=Prioritized(initial=ReturnPriority(1))), [1, 2]),
    ("reduce over their axes", lambda: goals(jnp.equal, np.ones(2)),
     lambda: goals(lambda a, d: (a == d).all(), np.ones(2)), [1]),
    ("Make them match in the example", lambda: goals(jnp.array_equal, 1.0),
     lambda: goals(jnp.array_equal, np.ones(2)), [1]),
    ("Pass `axis=2`", lambda: added(PIXELS, PIXELS, codecs={"x": FrameStack(4)}),
     lambda: added(PIXELS, PIXELS, codecs={"x": FrameStack(4, axis=2)}), [PIXELS.tolist()]),
    ("by its path", lambda: items(NESTED, codecs={"obs": FrameStack(2)}),
     lambda: called(lambda b, s: everything(b, s).data["obs"]["a"].tolist(),
                    NESTED, codecs={("obs", "a"): FrameStack(2)}),
     [[1, 1]]),
    ("random key.*Remove its `Cast`", lambda: Buffer(8, codecs={"k": Cast(int)}).init({"k": KEY}),
     lambda: Buffer(8).spec({"k": KEY}, 1).stored["k"].dtype, KEY.dtype),
    ("Remove its codec", lambda: items(codecs={"truncated": Cast(np.uint8)}),
     lambda: items(field="truncated"), [False, True]),
    ("Move it", lambda: items(codecs={"next_obs": SharedNext()}),
     lambda: items(field="next_obs", codecs={"obs": SharedNext()}), [2, 3]),
    ("with a tuple of codecs", lambda: items(codecs={"obs": SharedNext(), "next_obs": Cast(int)}),
     lambda: items(field="next_obs", codecs={"obs": (SharedNext(), Cast(int))}), [2, 3]),
    ("change `decode`", lambda: items(codecs={"obs": Codec(lambda x: (x, x), lambda x: x)}),
     lambda: items(codecs={"obs": Codec(lambda x: (x, x), lambda x: x[0])}), [1, 2]),
    ("such as `jax.random.key\\(0\\)`", lambda: drawn(0), lambda: drawn(jax.random.key(0)), [0, 1]),
    ("Pick one", lambda: drawn(jax.random.split(KEY)), lambda: drawn(jax.random.split(KEY)[0]),
     [0, 1]),
    ("Lower it", lambda: drawn(size=2**31), lambda: drawn(size=2), [0, 1]),
    ('at stride 1, `"pad"`', lambda: drawn(view=Sequences(2, stride=2, boundary="pad")),
     lambda: drawn(view=Sequences(2, boundary="pad")), [0, 1]),
    ("Build the buffer with it", lambda: drawn(view=Episodes(2)),
     lambda: items(view=Episodes(2)), [[1, 2]]),
    ("mark it static", lambda: called(lambda b, s: jax.jit(b.sample)(s, KEY, 3)),
     lambda: called(lambda b, s: jax.jit(b.sample, static_argnums=2)(s, KEY, 3).valid.sum()), 3),
    ("`Index\\(env, t\\)`", lambda: called(lambda b, s: b.get(s, [1])),
     lambda: called(lambda b, s: b.get(s, Index(0, [1])).data["obs"]), 2),
    ("`jax.tree.map\\(lambda x: x\\[0\\], state\\)`",
     lambda: called(lambda b, s: stacked(s, lambda state: state)),
     lambda: called(lambda b, s: stacked(s, lambda state: jax.tree.map(lambda x: x[0], state))), 2),
    ("whose `init` made it", lambda: called(lambda b, s: Buffer(9).num_items(s)),
     lambda: called(lambda b, s: b.num_items(s)), 2),
    ("Remove that codec", lambda: rewritten({"obs": [7]}, codecs={"obs": SharedNext()}),
     lambda: rewritten({"obs": [7]}), [7, 2]),
    ("use `truncate`", lambda: rewritten({"truncated": [1]}),
     lambda: called(lambda b, s: everything(b, b.truncate(s)).data["truncated"], PATH[:1]), True),
    ("or pass `shares`", lambda: mixed(Buffer(8, sampler=Prioritized())),
     lambda: mixed(Buffer(8, sampler=Prioritized()), {"a": 1, "b": 1}), [0, 1]),
    ("views of the same kind", lambda: mixed(Buffer(8, view=Sequences(2))), mixed, [0, 1]),
    ("at least one buffer a share", lambda: mixed(shares={"a": 0, "b": 0}),
     lambda: mixed(shares={"a": 1, "b": 1}), [0, 1]),
    ("`num_envs`.*Make it 4", lambda: sharded(3), lambda: sharded(4), [7, 7]),
    ("`batch_size`.*Make it 4", lambda: sharded(2, 3), lambda: sharded(2, 4), [7] * 4),
    ("among \\('x',\\)", lambda: sharded(axis="data"), lambda: sharded(axis="x"), [7, 7]),
    ("Pass None for no limit", lambda: called(lambda b, s: Stateful(b, s, samples_per_step=0)),
     lambda: called(lambda b, s: Stateful(b, s, samples_per_step=None).sample(9).valid.sum()), 9),
    ("Return `state, None`", lambda: called(lambda b, s: Stateful(b, s).apply(lambda s: s)),
     lambda: called(lambda b, s: Stateful(b, s).apply(lambda s: (s, None))), None),
    ("`rename=\\{'your_name': 'obs'\\}`", lambda: loaded("obs", "obs", more={"seen": [0, 1, 2]}),
     lambda: loaded("obs", "obs", more={"seen": [0, 1, 2]}, rename={"seen": "obs"}), [0, 1, 2]),
    ("`rename=\\{'actions': None\\}`", lambda: loaded("action", more=TWO_ACTIONS),
     lambda: loaded("action", more=TWO_ACTIONS, rename={"actions": None}), [7, 8, 9]),
    ("`rename=\\{'your_name': 'terminated'\\}`", lambda: loaded("obs", "terminated"),
     lambda: loaded("terminated", "terminated", more={"over": [1, 0, 1]},
                    rename={"over": "terminated"}), [True, False, True]),
    ("`ends='truncated'` if no episode terminates", lambda: loaded("obs", "terminated"),
     lambda: loaded("truncated", "terminated", ends="truncated"), [False, False, True]),
    ("`time_limit=N`", lambda: loaded("obs", "terminated", more={"done": [1, 0, 1]}),
     lambda: loaded("terminated", "terminated", more={"done": [1, 0, 1]}, time_limit=2),
     [True, False, False]),
    ("`ends='terminated'` if none", lambda: loaded("obs", "terminated", more={"done": [1, 0, 1]}),
     lambda: loaded("terminated", "terminated", more={"done": [1, 0, 1]}, ends="terminated"),
     [True, False, True]),
    ("`rename=\\{'notes': None\\}`", lambda: loaded("obs", more={"notes": [[1], [], []]}),
     lambda: loaded("obs", more={"notes": [[1], [], []]}, rename={"notes": None}), [0, 1, 2]),
    ("Trim them", lambda: loaded("reward", more={"reward": [1, 2, 3, 4]}),
     lambda: loaded("reward", more={"reward": [1, 2, 3]}), [1, 2, 3]),
    ("Did you mean `reward`", lambda: loaded("obs", rename={"rewad": "pay"}),
     lambda: loaded("pay", rename={"reward": "pay"}, more={"rewards": [0, 0, 0]}), [1, 1, 1]),
]  # fmt: skip


@pytest.fixture(autouse=True)
def _warnings_raise():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


def advises(words):
    return pytest.raises((ValueError, TypeError, OSError, RuntimeError, UserWarning), match=words)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("words", "mistake", "followed", "expected"),
    ADVICE,
    ids=[re.sub(r"\W+", " ", row[0]).strip()[:40] for row in ADVICE],
)
def test_following_the_advice(words, mistake, followed, expected):
    with advises(words):
        mistake()
    assert followed() == expected


@pytest.mark.slow
def test_a_donated_state():
    buffer = Buffer(4)
    old = buffer.init(0)
    returned = jax.jit(buffer.add, donate_argnums=0)(old, 7)
    with advises("donated.*the state that the function returned"):
        buffer.add(old, 8)
    replay = Stateful(buffer, returned)
    replay.extend([8])
    with advises("donated.*`Stateful.state`"):
        buffer.num_items(returned)
    assert everything(buffer, replay.state).data.tolist() == [7, 8]


@pytest.mark.slow
def test_a_stateful_inside_jit_and_an_index_of_a_mixture():
    buffers = {"a": Buffer(4), "b": Buffer(4)}
    replay = Stateful(buffers["a"], buffers["a"].init(0))
    with advises("in a function that you pass to `Stateful.apply`"):
        jax.jit(replay.add)(7)
    replay.apply(lambda state, x: (buffers["a"].add(state, x), None), 7)
    states = {"a": replay.state, "b": buffers["b"].add(buffers["b"].init(0), 8)}
    both = Mixture(buffers, {"a": 1, "b": 1}).sample(states, KEY, 2).index
    with advises(re.escape("Index(jnp.where(index.source == i, index.env, -1), index.t)")):
        replay.get(both)
    batch = replay.get(Index(jnp.where(both.source == 0, both.env, -1), both.t))
    assert batch.data[batch.valid].tolist() == [7]


def test_checkpoints(tmp_path):
    buffer = Buffer(8)
    state = filled(buffer, PATH)
    (tmp_path / "file").touch()
    with advises("Choose another path"):
        save(tmp_path / "file", buffer, state)
    with advises("call it outside `jit`"):
        jax.jit(lambda state: save(tmp_path / "run", buffer, state))(state)
    save(tmp_path / "run", buffer, state)
    with advises("Pass the path that was given to `save`"):
        restore(tmp_path, buffer, step())
    with advises("Only `capacity` may be larger"):
        restore(tmp_path / "run", Buffer(4), step())
    with advises("Pass the example that was saved"):
        restore(tmp_path / "run", buffer, {"obs": 0.0})
    state = restore(tmp_path / "run", Buffer(9), step())
    assert everything(Buffer(9), state).data["obs"].tolist() == [1, 2]


def test_archives(tmp_path):
    buffer, log = Buffer(8), tmp_path / "log"
    archive, state = Archive(log), filled(buffer, episodes([1, 2]))
    with advises("Call it from Python"):
        jax.jit(lambda state: archive.write(buffer, state))(state)
    archive.write(buffer, state)
    with advises("on `flush` or `close`"):
        datasets.load_archive(log)
    archive.close()
    with advises("Open a new `Archive` there"):
        archive.write(buffer, state)
    with Stateful(buffer, state, archive=Archive(log)) as replay:
        replay.add(step(3))
    with advises(re.escape("Stateful(buffer, replay.state, archive=Archive(directory))")):
        replay.add(step(4))
    with Stateful(buffer, replay.state, archive=Archive(log)) as replay:
        replay.add(step(4))
    with advises("Give it a directory of its own"):
        Archive(log).write(buffer, buffer.init(0))
    with advises("raise `max_bytes`"):
        datasets.load_archive(log, max_bytes=8)
    with advises("or a part of it"):
        datasets.load_archive(log, example={"x": 0})
    with advises(re.escape(f"datasets.load_archive({str(log)!r})")):
        datasets.stream(tmp_path)
    steps = datasets.load_archive(log, example={"obs": 0}, max_bytes=10**6)
    assert steps["obs"].tolist() == [1, 2, 3, 4]
