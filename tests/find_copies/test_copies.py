"""Nothing costs memory in proportion to the capacity, and `find_copies` shows it when it would."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import EXAMPLE, Case
from helpers import KEY, step

import jaxreplay
from jaxreplay import Buffer, Prioritized, Sequences, Transitions, find_copies

pytestmark = pytest.mark.usefixtures("optimizing_compiler")

WIDE = step() | {"obs": np.zeros(17, np.float32), "next_obs": np.zeros(17, np.float32)}


def per_env(buffer, example):
    return jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * buffer.num_envs), example)


def looped(body, buffer, example, copies=None):
    """A scan of `body(buffer, state, step, key)`, and its abstract arguments."""

    def loop(state, steps, key):
        def one(state, key):
            return body(buffer, state, steps, key)

        return jax.lax.scan(one, state, jax.random.split(key, 5))

    def arguments(key):
        return buffer.init(example), per_env(buffer, example), key

    if copies:
        return jax.vmap(loop), jax.eval_shape(jax.vmap(arguments), jax.random.split(KEY, copies))
    return loop, jax.eval_shape(arguments, KEY)


def temporary_bytes(loop, arguments):
    compiled = jax.jit(loop, donate_argnums=0).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def assert_in_place(body, buffer, example, copies=None):
    """With a million slots, a copy of anything that has an entry per slot takes a megabyte."""
    large = dataclasses.replace(buffer, capacity=2**22)
    assert temporary_bytes(*looped(body, large, example, copies)) < 2**18


def errors(batch):
    return batch.data["reward"].reshape(len(batch.valid), -1).sum(1)


def usual(buffer, state, steps, key):
    state = buffer.add(state, steps, truncate=jax.random.bernoulli(key, 0.1, (buffer.num_envs,)))
    batch = buffer.sample(state, key, 8)
    return buffer.update_priorities(state, batch.index, errors(batch)), batch


def sample_first(buffer, state, steps, key):
    batch = buffer.sample(state, key, 8)
    state = buffer.update_priorities(state, batch.index, errors(batch))
    return buffer.add(state, steps), batch


def everything_at_once(buffer, state, steps, key):
    state = buffer.add(buffer.add(state, steps), steps)
    state = buffer.extend(state, jax.tree.map(lambda x: jnp.stack([x] * 3), steps))
    batch = buffer.sample(state, key, 8, replace=False)
    again = buffer.get(state, batch.index), buffer.epoch(state, key, 8, 1)
    state = buffer.write_back(state, batch.index, {"memory": jnp.ones((8, 2))})
    state = buffer.update_priorities(state, batch.index, errors(batch))
    state, popped = buffer.pop(buffer.truncate(state))
    return buffer.add(state, steps), (batch, again, popped, buffer.stats(state))


def choosing(buffer, state, steps, key):
    """The reads that choose items, each before a write that doesn't depend on it."""
    state = buffer.add(buffer.add(state, steps), steps)
    batch = buffer.sample(state, key, 8, last=100)
    history = buffer.sample(state, key, 8, view=Sequences(2, before=2, boundary="pad"))
    reads = batch, history, buffer.episode_span(state, batch.index), buffer.can_sample(state)
    row = jax.random.randint(key, (8,), 0, 2)
    reads += (buffer.sample(state, key, 8, env=row, view=Transitions(2), n_step=row + 1),)
    return buffer.add(buffer.pop(state)[0], steps), reads


CASES = [
    Case("3-step", "max", "plain"),
    Case("steps", "uniform", "shared", overwrite=False),
    Case("cross-stride", "fixed", "chain"),
    Case("drop-stride", "return", "cast"),
    Case("pad-stride", "uniform", "plain"),
    Case("episodes", "max", "frames"),
    Case("future", "max", "shared"),
    Case("1-step", "max", "squeezed"),
    Case("stacks", "max"),
    Case("edge-stacks", "recent", "shared"),
]
LOOKING_BACK = [
    Case("pad-history", "uniform"),
    Case("cross-history", "max"),
    Case("reached", "max"),
    Case("stacks", "recent"),
]


@pytest.mark.slow
@pytest.mark.parametrize("copies", [None, 2], ids=["alone", "vmapped"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_usual_cycle_is_in_place(case, copies):
    assert_in_place(usual, case.buffer(), EXAMPLE, copies)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES[:4], ids=str)
def test_sampling_before_adding_is_in_place(case):
    assert_in_place(sample_first, case.buffer(), EXAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("case", [CASES[2], CASES[3], CASES[5]], ids=str)
def test_any_order_of_calls_is_in_place(case):
    assert_in_place(everything_at_once, case.buffer(), EXAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("case", LOOKING_BACK, ids=str)
def test_looking_back_and_choosing_recent_items_is_in_place(case):
    assert_in_place(choosing, case.buffer(), EXAMPLE)


def passing_over_priorities(buffer, state, steps, key):
    state, batch = usual(buffer, state, steps, key)
    is_due = jax.random.bernoulli(key, 0.1)
    state = jax.lax.cond(is_due, buffer.refresh_priorities, lambda state: state, state)
    return buffer.clear(state, jnp.stack([is_due, ~is_due])), batch


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["uniform", "max"])
def test_clearing_and_refreshing_copy_no_steps(sampler):
    buffer = dataclasses.replace(Case("drop", sampler).buffer(), capacity=2**20)
    loop, arguments = looped(passing_over_priorities, buffer, EXAMPLE)
    assert {copy.field for copy in find_copies(loop, *arguments)} <= {"priorities", "starts"}
    if sampler == "uniform":
        assert temporary_bytes(loop, arguments) < 2**18


@pytest.mark.slow
def test_a_batch_that_is_wider_than_the_trees_upper_levels_is_in_place():
    def body(buffer, state, steps, key):
        state = buffer.add(state, steps)
        batch = buffer.sample(state, key, 256)
        return buffer.update_priorities(state, batch.index, errors(batch)), None

    assert_in_place(body, Buffer(8, num_envs=2, sampler=Prioritized()), step())


@pytest.mark.jax_version
@pytest.mark.slow
def test_temporary_memory_is_the_same_at_any_capacity():
    sizes = {
        temporary_bytes(
            *looped(
                usual,
                Buffer(capacity, num_envs=2, view=Transitions(3), sampler=Prioritized()),
                WIDE,
            )
        )
        for capacity in (10**5, 10**7)
    }
    # An older compiler keeps a few more scalars for the deeper tree.
    assert max(sizes) - min(sizes) <= (0 if jax.__version_info__ >= (0, 10) else 32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.complex64])
def test_no_dtype_makes_a_pass_over_the_storage(dtype):
    example = {"obs": jnp.zeros(17, dtype), "value": jnp.zeros((), dtype)}
    buffer = Buffer(10**5, num_envs=2)
    assert find_copies(buffer.add, buffer.init(example), per_env(buffer, example)) == []


@pytest.mark.slow
def test_waiting_for_reads_changes_no_value_and_leaks_no_tracer():
    buffer = Case("3-step", "max").buffer()
    steps, state = per_env(buffer, EXAMPLE), buffer.init(EXAMPLE)

    def body(state):
        inner = jax.vmap(lambda key: buffer.sample(state, key, 2))(jax.random.split(KEY, 2))
        return *sample_first(buffer, state, steps, KEY), inner

    with jax.checking_leaks():
        jitted = jax.jit(body).lower(state).compile()
    for _ in range(5):
        expected = body(state)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), jitted(state), expected)
        state = expected[0]


# From this version on, XLA's CPU compiler puts a read before an unrelated write by itself.
ORDERS_HIDDEN_READS = jax.__version_info__ >= (0, 12, 2)


def after(values):
    """A key that depends on `values`. Reading an old state with it makes a copy unavoidable."""
    return jax.random.fold_in(KEY, values.sum().astype(jnp.int32))


class TestFindCopies:
    buffer = Buffer(100_000, num_envs=4, view=Transitions(3), sampler=Prioritized())

    def copied(self, body, copies=None):
        loop, arguments = looped(body, self.buffer, WIDE, copies)
        found = find_copies(loop, *arguments)
        # An independent witness: a copy needs room.
        assert bool(found) == (temporary_bytes(loop, arguments) > 100_000)
        return {copy.field: copy for copy in found}

    @pytest.mark.jax_version
    @pytest.mark.slow
    @pytest.mark.parametrize("body", [usual, sample_first])
    def test_clean_steps(self, body):
        assert self.copied(body) == {}

    @pytest.mark.jax_version
    @pytest.mark.slow_after_first
    @pytest.mark.parametrize("is_late", [False, True])
    def test_a_hidden_read_names_the_field_that_was_read(self, is_late):
        def body(buffer, state, steps, key):
            new = buffer.add(state, steps)
            key = after(buffer.sample(new, key, 8).data["obs"]) if is_late else key
            return new, jax.jit(lambda state: buffer.sample(state, key, 8).data["obs"])(state)

        found = self.copied(body)
        assert "next_obs" not in found
        assert ("obs" in found) == (is_late or not ORDERS_HIDDEN_READS)
        if "obs" in found:
            assert found["obs"].nbytes == 100_000 * 17 * 4
            assert "Add before you sample" in str(found["obs"])

    def test_priorities_read_apart_from_their_update(self):
        def body(buffer, state, steps, key):
            def chances(state, key):
                index = jaxreplay.Index(0, jax.random.randint(key, (8,), 0, 99))
                return index, buffer.get(state, index).probability

            index, _ = chances(state, key)
            new = buffer.update_priorities(state, index, jnp.ones(8))
            return new, chances(state, after(chances(new, key)[1]))

        assert list(self.copied(body)) == ["priorities"]

    @pytest.mark.slow
    def test_a_write_under_a_vmapped_cond_and_its_cure(self):
        def branching(buffer, state, steps, key):
            add = jax.random.bernoulli(key)
            return jax.lax.cond(add, lambda: buffer.add(state, steps), lambda: state), None

        def masking(buffer, state, steps, key):
            return buffer.add(state, steps, mask=jnp.full(4, jax.random.bernoulli(key))), None

        found = self.copied(branching, copies=2)
        assert "`mask=`" in found["obs"].cure
        assert found["next_obs"].nbytes == 2 * 100_000 * 17 * 4
        assert self.copied(masking, copies=2) == {}

    def test_a_state_that_is_donated_only_by_an_inner_jit(self):
        inner = jax.jit(self.buffer.add, donate_argnums=0)
        outer = jax.jit(lambda unused, carry: {"replay": inner(carry["replay"], carry["steps"])})
        carry = {"replay": self.buffer.init(WIDE), "steps": per_env(self.buffer, WIDE)}
        found = find_copies(outer, jnp.zeros(3), carry)
        fields = {field for copy in found for field in copy.field.split(", ")}
        assert fields == {"obs", "next_obs", "episode flags", "reward", "priorities"}
        assert all("not donated" in copy.cure for copy in found)
        assert self.buffer.num_items(carry["replay"]) == 0

    @pytest.mark.slow_after_first
    @pytest.mark.parametrize("copies", [False, True])
    @pytest.mark.parametrize("extra", ["constant", "print", "ref", "key", "stratified"])
    def test_other_inputs_hide_no_copy(self, extra, copies):
        buffer = Buffer(100_000, sampler=Prioritized(stratified=extra == "stratified"))
        if extra == "ref" and not hasattr(jax, "new_ref"):
            pytest.skip("needs a newer JAX")
        table, counter = jnp.arange(5000.0), jax.new_ref(jnp.zeros(7)) if extra == "ref" else None

        def train(unused, carry):
            state = buffer.add(carry["state"], carry["new"])
            obs = buffer.sample(state, KEY, 512).data["obs"]
            if copies:
                obs = buffer.sample(carry["state"], after(obs), 512).data["obs"]
            if extra == "constant":
                obs += table[obs.astype(int)]
            if extra == "print":
                jax.debug.print("{}", obs[0, 0], ordered=True)
            if extra == "ref":
                counter[...] += obs[0, 0]
            return carry | {"state": state}, obs

        new = {"obs": jnp.zeros(17)}
        carry = {"state": buffer.init(new), "new": new} | ({"aθ": 0} if extra == "key" else {})
        found = [copy.field for copy in find_copies(train, jnp.zeros(3), carry)]
        assert found[:1] == ["obs"] * copies

    @pytest.mark.jax_version
    @pytest.mark.parametrize("donated", [(), 1])
    def test_pmap(self, donated):
        buffer, new = Buffer(100_000), {"obs": jnp.zeros(17)}
        add = jax.pmap(lambda _, state, new: buffer.add(state, new), donate_argnums=donated)
        args = jax.tree.map(lambda x: np.stack([x, x]), (0, buffer.init(new), new))
        cures = {copy.field: copy.cure for copy in find_copies(add, *args)}
        assert "obs" not in cures if donated else "not donated" in cures["obs"]

    def test_two_states_are_told_apart(self):
        buffer = Buffer(100_000)
        steps = [{name: jnp.zeros(17)} for name in "ab"]

        def both(first, second):
            return buffer.add(first, steps[0]), buffer.add(second, steps[1])

        for donated, copied in enumerate("ba"):
            found = find_copies(jax.jit(both, donate_argnums=donated), *map(buffer.init, steps))
            kept = [copy.field for copy in found if "not donated" in copy.cure]
            assert kept == [copied, "episode flags"]

    @pytest.mark.jax_version
    @pytest.mark.slow
    def test_a_state_that_is_rebuilt_between_a_read_and_a_write_and_its_cure(self):
        def rebuilt(buffer, state, steps, key):
            obs = buffer.sample(state, key, 8).data["obs"]
            return buffer.add(jax.tree.map(lambda x: x, state), steps), obs

        def rebuilt_later(buffer, state, steps, key):
            obs = buffer.sample(state, key, 8).data["obs"]
            return jax.tree.map(lambda x: x, buffer.add(state, steps)), obs

        found = self.copied(rebuilt)
        assert found == {} if ORDERS_HIDDEN_READS else "rebuild the state" in found["obs"].cure
        assert self.copied(rebuilt_later) == {}

    @pytest.mark.slow_after_first
    @pytest.mark.parametrize(
        "garble",
        [
            lambda text: None,
            lambda text: text.replace("%", ""),
            lambda text: text.replace(" parameter(", " parameter["),
            lambda text: text.replace(",17]", ",18]"),
        ],
    )
    def test_a_program_that_it_cannot_read_never_passes(self, garble, monkeypatch):
        as_text = jax.stages.Compiled.as_text
        monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda self: garble(as_text(self)))
        buffer, new = Buffer(100), {"obs": jnp.zeros(17)}
        with pytest.raises(RuntimeError, match="could not check"):
            find_copies(buffer.add, buffer.init(new), new)

    def test_a_step_that_leaves_its_state_alone(self):
        with pytest.warns(UserWarning, match="nothing to check"):
            find_copies(lambda state, x: x + 1, self.buffer.init(WIDE), 1.0)

    def test_without_a_state(self):
        with pytest.raises(ValueError, match="no buffer's state"):
            find_copies(jnp.sin, 1.0)


FIRST = jaxreplay.Index(0, [0])
WRITES = {
    "add": (WIDE,),
    "extend": (jax.tree.map(lambda x: np.asarray(x)[None], WIDE),),
    "truncate": (),
    "clear": (),
    "pop": (),
    "refresh_priorities": (),
    "update_priorities": (FIRST, [1.0]),
    "write_back": (FIRST, {}),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("method", WRITES)
def test_a_write_that_copies_a_large_state_says_so(method, recwarn):
    small, large = (Buffer(size, sampler=Prioritized()) for size in (10, 300_000))
    state, write = large.init(WIDE), getattr(large, method)
    getattr(small, method)(small.init(WIDE), *WRITES[method])
    jax.eval_shape(lambda state: write(state, *WRITES[method]), state)
    assert not recwarn
    write(state, *WRITES[method])
    assert [f"jax.jit(buffer.{method}, donate" in str(each.message) for each in recwarn] == [True]
    assert recwarn[0].filename == __file__
