"""`Stateful` from Python loops and threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from contract import Case, Harness
from helpers import assert_same, everything, index, stack, step

from jaxreplay import (
    Archive,
    Buffer,
    Codec,
    Episodes,
    FrameStack,
    Index,
    Prioritized,
    Sequences,
    Stateful,
    datasets,
)

PATIENCE = 60  # Only ever reached by a failing test.


def counting(capacity=100, **options):
    buffer = Buffer(capacity, **options)
    return buffer, buffer.init({"x": 0})


def numbers(*bounds):
    return {"x": np.arange(*bounds)}


class Pure:
    """Lets the contract's harness drive a `Stateful`, which ignores the state that it is passed."""

    def __init__(self, buffer, state):
        # Its random steps break off on purpose.
        self.capacity, self.replay = buffer.capacity, Stateful(buffer, state, check_steps=False)

    def __getattr__(self, name):
        return lambda _, *args, **options: getattr(self.replay, name)(*args, **options)

    def pop(self, _):
        return None, self.replay.pop()


def test_it_agrees_with_the_list_model():
    harness = Harness(Case("3-step", "max", "frames"))
    harness.buffer = Pure(harness.buffer, harness.state)
    names = ["extend", "add", "update", "write_back", "truncate", "pop"]
    for seed, name in enumerate([*names, "clear", *names, "clear", *names]):
        harness.call(
            {"name": name, "seed": seed, "kept": 0.8, "ends": 0.2, "breaks": 0.1, "options": True}
        )
        harness.check_counts()
        harness.check_get()
    harness.check_episode_spans()


def test_writes_are_in_place_and_state_is_a_copy():
    buffer, state = counting(100_000)
    replay = Stateful(buffer, state)
    address = state.arrays.records[0].unsafe_buffer_pointer()
    replay.add({"x": 1})
    copy = replay.state
    replay.extend(numbers(2, 9))
    replay.truncate()
    assert replay._owner.states[""].arrays.records[0].unsafe_buffer_pointer() == address
    assert (buffer.num_items(copy), replay.num_items()) == (1, 8)


@pytest.mark.parametrize("method", ["add", "extend", "apply"])
def test_arrays_may_be_reused_as_soon_as_a_call_returns(method):
    buffer = Buffer(2 * 96, num_envs=2, sampler=Prioritized(1.0, eps=0.0))
    replay = Stateful(buffer, buffer.init(np.zeros(20_000, np.uint8)))
    rows = 16 if method == "extend" else 1
    memory = np.zeros(rows * 40_000 + 64, np.uint8)
    # JAX reads an array in place if it is aligned.
    obs = memory[-memory.ctypes.data % 64 :][: rows * 40_000].reshape(rows, 2, -1)
    priority = np.zeros((rows, 2), np.float32)

    def add(state, obs, priority):
        return buffer.add(state, obs, priority=priority), None

    for value in range(1, 96 // rows + 1):
        obs[...] = priority[...] = value
        if method == "add":
            replay.add(obs[0], priority=priority[0])
        elif method == "extend":
            replay.extend(obs, priority=priority)
        else:
            replay.apply(add, obs[0], priority[0])
    obs[...] = priority[...] = 0
    batch, expected = replay.get(index(range(96))), 1 + np.arange(96) // rows
    assert (np.asarray(batch.data) == expected[:, None]).all()
    np.testing.assert_allclose(batch.probability, expected / expected.sum() / 2, 1e-5)


@pytest.mark.ci
@pytest.mark.slow
def test_writes_that_are_put_off_take_effect_in_their_order():
    replay = Stateful(*counting(2, sampler=Prioritized(1.0, eps=0.0)))
    priority = np.float32([4])
    replay.add({"x": 0})
    with pytest.raises(RuntimeError):  # From now on, this draw runs with the writes before it.
        replay.sample(2, replace=False)
    replay.update_priorities(index([0]), priority)
    priority[0] = 9
    replay.add({"x": 1})  # It takes the largest priority so far, 4.
    assert replay.sample(2, replace=False).probability.tolist() == [0.5, 0.5]
    replay.add({"x": 2})
    replay.update_priorities(index([1]), np.float32([12]))
    batch = replay.sample(2, replace=False)
    chances = dict(zip(batch.data["x"].tolist(), batch.probability.tolist(), strict=True))
    assert chances == pytest.approx({1: 0.75, 2: 0.25})


def test_two_priority_updates_in_a_row_both_take_effect():
    replay = Stateful(*counting(2, sampler=Prioritized(1.0, eps=0.0)))
    replay.extend(numbers(2))
    replay.update_priorities(index([0]), np.float32([2]))
    replay.update_priorities(index([1]), np.float32([6]))
    np.testing.assert_allclose(replay.get(index([0, 1])).probability, [2 / 8, 6 / 8], 1e-6)


def test_device_arrays_may_be_donated_after_a_call():
    replay = Stateful(*counting())
    x = jax.numpy.array(7)
    replay.add({"x": x})
    x.delete()
    assert replay.sample(1).data["x"] == 7


def test_reading_donates_nothing():
    buffer, state = counting()
    state = buffer.add(state, {"x": 3})
    assert Stateful(buffer, state).sample(1).data["x"] == 3
    assert everything(buffer, state).data["x"].tolist() == [3]


def test_the_seed_fixes_the_draws_and_each_draw_differs():
    def draws(seed):
        replay = Stateful(*counting(), seed)
        replay.extend(numbers(100))
        return [replay.sample(8).data["x"].tolist() for _ in range(2)]

    first, second = draws(0)
    assert draws(0) == [first, second] != draws(1)
    assert first != second
    assert draws(0) != draws(2**40) != draws(2**41)


def test_restoring_with_another_seed_changes_the_draws(tmp_path):
    def draw(replay):
        return replay.sample(8).data["x"].tolist()

    def restored(**seed):
        return Stateful.restore(tmp_path, Buffer(100), {"x": 0}, **seed)

    replay, other = Stateful(*counting(), 3), Stateful(*counting(), 4)
    for each in (replay, other):
        each.extend(numbers(100))
    draw(replay)
    replay.save(tmp_path)
    restored().save(tmp_path)
    assert draw(restored()) == draw(restored(seed=3)) == draw(replay)
    assert draw(restored(seed=4)) == draw(other)


def test_each_epoch_covers_all_items_in_a_new_order():
    replay = Stateful(*counting())
    replay.extend(numbers(20))
    passes = [
        [x for i in range(4) for x in replay.epoch(5, i).data["x"].tolist()] for _ in range(2)
    ]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(20))
    assert passes[0] != passes[1]


def test_paths_of_any_length_compile_a_few_times(caplog):
    buffer, state = counting(6000)
    replay, total = Stateful(buffer, state), 0
    with jax.log_compiles():
        for length in range(100):
            path = numbers(total, total + length)
            replay.extend(jax.device_put(path) if length % 2 else path)
            total += length
    assert 0 < caplog.text.count("Compiling") <= 4
    assert everything(buffer, replay.state).data["x"].tolist() == list(range(total))


def test_a_call_that_fails_leaves_the_state_usable():
    replay = Stateful(*counting(sampler=Prioritized()))
    replay.add({"x": 5})
    other = counting(7)[0]
    for call in [
        lambda: replay.add({"x": 1.5}),
        lambda: replay.extend({"x": [1, 2**40]}),
        lambda: replay.update_priorities(index([0]), [1, 2]),
        lambda: replay.write_back(index([0]), {"y": [1]}),
        lambda: replay.sample(1, view=Sequences),
        lambda: replay.sample(1, view=Episodes(2)),
        lambda: replay.sample(1, min_items=None),
        lambda: replay.sample(1, wait="no"),
        lambda: jax.jit(lambda x: replay.add({"x": x}))(6),
        lambda: replay.apply(lambda state: state),
        lambda: replay.apply(lambda state: (other.init({"x": 0}), None)),
        lambda: replay.apply(lambda state: (state, int("x"))),
    ]:
        with pytest.raises((ValueError, TypeError)):
            call()
        assert replay.sample(1).data["x"] == 5


@pytest.mark.jax_version
@pytest.mark.parametrize(
    "call",
    [
        lambda replay, _: replay.add({"x": 6}),
        lambda replay, x: replay.extend({"x": x[None]}),
        lambda replay, x: replay.update_priorities(Index(x[None], x[None]), np.ones(1)),
        lambda replay, _: replay.sample(1),
        lambda replay, _: replay.num_items(),
    ],
)
def test_calls_inside_jit_are_refused(call):
    replay = Stateful(*counting(sampler=Prioritized()))
    replay.add({"x": 5})
    with pytest.raises(ValueError, match=r"inside `jit`.*`Stateful.apply`"):
        jax.jit(lambda x: call(replay, x))(0)
    assert (replay.num_items(), replay.sample(1).data["x"]) == (1, 5)


@pytest.mark.jax_version
def test_a_draw_whose_callback_raises_loses_no_step():
    is_broken = threading.Event()

    def on_host(x):
        if is_broken.is_set():
            raise OSError("undecodable")
        return x

    def decode(x):
        one_by_one = {"vmap_method": "sequential"} if jax.__version_info__ >= (0, 4, 34) else {}
        return jax.pure_callback(on_host, x, x, **one_by_one)

    replay = Stateful(*counting(codecs={"x": Codec(lambda x: x, decode)}))
    for x in range(2):
        replay.add({"x": x})
        assert replay.sample(1).valid.all()
    replay.add({"x": 2})
    is_broken.set()
    with pytest.raises(Exception, match="undecodable"):
        replay.sample(1)
    is_broken.clear()
    assert replay.get(index(range(3))).data["x"].tolist() == [0, 1, 2]


def test_a_batch_too_large_for_memory_loses_no_step():
    buffer = Buffer(2)
    replay = Stateful(buffer, buffer.init(np.zeros(2**24, np.float32)))
    replay.add(np.ones(2**24, np.float32))
    with pytest.raises(RuntimeError, match=r"(?i)memory"):
        replay.sample(2**24)  # More bytes than a process can address.
    assert (replay.sample(1).data == 1).all()


def test_apply_runs_a_compiled_step_in_place():
    buffer, state = counting()
    replay, traces = Stateful(buffer, state), []

    def add_twice(state, x):
        traces.append(x)
        state = buffer.add(buffer.add(state, {"x": x}), {"x": -x})
        return state, buffer.num_items(state)

    assert [replay.apply(add_twice, x) for x in (1, 2)] == [2, 4]
    assert replay.get(index(range(4))).data["x"].tolist() == [1, -1, 2, -2]
    assert len(traces) == 1


def test_sampling_too_little_raises_or_waits():
    replay = Stateful(*counting())
    with pytest.raises(RuntimeError, match=r"holds 0 drawable items, and 1 are needed.*wait=True"):
        replay.sample(4)
    replay.extend(numbers(3))
    with pytest.raises(RuntimeError, match="holds 3 drawable items, and 4"):
        replay.sample(4, replace=False)
    with pytest.raises(TimeoutError, match=r"0\.05 s.*5 are needed"):
        replay.sample(4, min_items=5, timeout=0.05)
    with pytest.raises(ValueError, match="never hold"):
        replay.sample(4, min_items=101, wait=True)
    with pytest.raises(ValueError, match="`batch_size` is 101"):
        replay.sample(101, replace=False)
    with pytest.raises(ValueError, match="`seed` must be a whole number"):
        Stateful(*counting(), jax.random.key(0))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(replay.sample, 5, replace=False, timeout=PATIENCE)
        replay.extend(numbers(3, 5))
        assert sorted(waiting.result().data["x"].tolist()) == [0, 1, 2, 3, 4]


def test_prefilled_steps_allow_no_samples():
    buffer, state = counting(200)
    replay = Stateful(buffer, buffer.extend(state, numbers(100)), samples_per_step=2)
    replay.add({"x": 100})
    replay.add({"x": 101}, mask=False)
    with pytest.raises(RuntimeError, match="allows 2 more samples, not 3"):
        replay.sample(3)
    assert [replay.sample(1).valid.item() for _ in range(2)] == [True, True]
    with pytest.raises(RuntimeError, match="allows 0 more"):
        replay.sample(1)


@pytest.mark.slow
def test_many_writers_and_readers_lose_and_tear_nothing():
    buffer = Buffer(4 * 50, num_envs=4, view=Sequences(3), sampler=Prioritized())
    replay = Stateful(buffer, buffer.init({"x": 0, "copy": np.zeros(64)}))
    finished = threading.Event()

    def write(env):
        for x in range(300):
            new = {"x": np.full(4, 1000 * env + x), "copy": np.full((4, 64), 1000 * env + x)}
            replay.add(new, mask=np.arange(4) == env)

    def read():
        count = 0
        while not finished.is_set() or not count:
            batch = jax.device_get(replay.sample(16, timeout=PATIENCE))
            expected = (1000 * batch.index.env + batch.index.t)[:, None] + np.arange(3)
            assert (batch.data["x"] == expected).all()
            assert (batch.data["copy"] == expected[..., None]).all()
            replay.update_priorities(batch.index, np.arange(16))
            count += 1

    with ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            list(pool.map(write, range(4)))
        finally:
            finished.set()
        for reader in readers:
            reader.result()
    assert replay.span()[1].tolist() == [300] * 4

    stale = replay.stats()["stale_updates"]
    replay.update_priorities(index([0]), [1e9])
    assert replay.stats()["stale_updates"] == stale + 1


def test_a_queue_makes_writers_wait_for_room_and_readers_for_items():
    replay = Stateful(*counting(4, view=Sequences(2, stride=2), overwrite=False))
    with pytest.raises(TimeoutError, match="no item"):
        replay.pop(timeout=0.01)
    assert not replay.pop().valid.any()

    def write():
        for x in range(10):
            replay.add({"x": x}, timeout=PATIENCE)
        replay.extend(numbers(10, 40), timeout=PATIENCE)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        popped = [replay.pop(timeout=PATIENCE).data["x"][0].tolist() for _ in range(20)]
        writer.result()
    assert popped == [[x, x + 1] for x in range(0, 40, 2)]

    with pytest.raises(TimeoutError, match="first 4 rows were added"):
        replay.extend(numbers(9), timeout=0.01)
    with pytest.raises(TimeoutError, match="not added"):
        replay.add({"x": 0}, timeout=0.01)
    with pytest.raises(RuntimeError, match="not added"):
        replay.add({"x": 0})
    assert replay.stats()["dropped_steps"] == 0


def test_a_writer_that_waits_holds_up_only_its_own_envs():
    buffer, state = counting(4, num_envs=2, overwrite=False)
    replay, first = Stateful(buffer, state), np.array([True, False])
    path, mask = {"x": np.arange(8).reshape(4, 2)}, np.tile(first, (4, 1))
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(replay.extend, path, mask=mask, timeout=PATIENCE)
        replay.sample(1, min_items=2, timeout=PATIENCE)  # By now it waits for room.
        replay.add({"x": [-1, 9]}, mask=~first)
        with pytest.raises(TimeoutError, match="Another writer"):
            replay.add({"x": [-1, -1]}, timeout=0.01)
        for call in (replay.truncate, lambda: replay.add({"x": [-1, -1]})):
            with pytest.raises(RuntimeError, match=r"Another writer.*its own envs"):
                call()
        popped = [replay.apply(buffer.pop), *(replay.pop(timeout=PATIENCE) for _ in range(3))]
        writer.result()
    assert [batch.data["x"][batch.valid].tolist() for batch in popped] == [[0, 9], [2], [4], [6]]


def test_waiting_for_room_that_no_pop_can_make_is_an_error():
    buffer = Buffer(4, view=Episodes(4), overwrite=False)
    replay = Stateful(buffer, buffer.init(step()))
    with pytest.raises(ValueError, match=r"env 0 is full.*Raise `capacity`"):
        replay.extend(stack([step(x) for x in range(5)]), timeout=PATIENCE)
    replay.truncate()
    assert replay.pop().length.tolist() == [4]


def test_a_queue_full_of_episodes_too_short_for_an_item_moves_on():
    buffer = Buffer(4, view=Sequences(2, boundary="drop"), overwrite=False)
    replay = Stateful(buffer, buffer.init(step()))
    steps = stack([step(x, end="T") for x in range(9)] + [step(20), step(21)])
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(replay.extend, steps, timeout=PATIENCE)
        assert replay.pop(timeout=PATIENCE).data["obs"].tolist() == [[20, 21]]
        writer.result()


def test_batches_are_those_of_sample_and_their_thread_ends():
    ahead, plain = Stateful(*counting()), Stateful(*counting())
    for replay in (ahead, plain):
        replay.extend(numbers(50))
    batches = ahead.batches(4, prefetch=3)
    assert_same([next(batches) for _ in range(5)], [plain.sample(4) for _ in range(5)])
    batches.close()

    limited = Stateful(*counting(), samples_per_step=1)
    limited.extend(numbers(4))
    batches = limited.batches(4)
    assert next(batches).valid.all()
    batches.close()  # Its thread is waiting for more steps.
    assert not [thread for thread in threading.enumerate() if thread.name == "jaxreplay-prefetch"]
    with pytest.raises(TimeoutError, match="samples_per_step"):
        next(limited.batches(4, timeout=0.01))


def test_the_timeout_of_batches_counts_only_while_one_is_asked_for():
    replay = Stateful(*counting(), samples_per_step=1)
    replay.extend(numbers(4))
    batches = replay.batches(4, timeout=0.01)
    assert next(batches).valid.all()
    time.sleep(0.1)
    replay.extend(numbers(4))
    assert next(batches).valid.all()
    batches.close()


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_archive_gets_every_step_once_across_wraps_and_a_resume(tmp_path):
    def steps(*bounds):
        return stack([step(x, reward=1) for x in range(*bounds)])

    buffer, log, checkpoint = Buffer(5), tmp_path / "log", tmp_path / "checkpoint"
    with Stateful(
        buffer, buffer.extend(buffer.init(step()), steps(2)), archive=Archive(log)
    ) as replay:
        for x in range(2, 14):
            replay.add(step(x, reward=1))
        replay.extend(steps(14, 37))
        replay.pop()
        replay.write_back(index([36]), {"reward": [-1]})
        replay.add(step(37, reward=1))
        replay.save(checkpoint)
    with Stateful.restore(checkpoint, buffer, step(), archive=Archive(log)) as replay:
        replay.extend(steps(38, 50))
    replay.close()
    with pytest.raises(ValueError, match="closed its archive"):
        replay.add(step())
    archived = datasets.load_archive(log)
    assert (archived["obs"].tolist(), archived["reward"].tolist()) == (list(range(50)), [1] * 50)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_archive_gets_steps_that_unshared_frames_push_out_early(tmp_path):
    buffer = Buffer(40, codecs={"obs": FrameStack(4)})
    frames = np.arange(400).reshape(100, 4)
    state = buffer.init({"obs": frames[0]})
    with Stateful(buffer, state, archive=Archive(tmp_path), check_steps=False) as replay:
        for frame in frames:
            replay.add({"obs": frame})
        assert replay.stats()["num_steps"] < 20
    np.testing.assert_array_equal(datasets.load_archive(tmp_path)["obs"], frames)
