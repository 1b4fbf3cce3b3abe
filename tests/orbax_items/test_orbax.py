"""A `CheckpointManager` holds a buffer beside the agent."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import assert_same, enable_x64, everything, filled, stack, step

import jaxreplay
from jaxreplay import Archive, Buffer, Mixture, Prioritized, Stateful, Transitions, datasets
from jaxreplay.orbax import Restore, Save

BUFFER = Buffer(8, view=Transitions(2), sampler=Prioritized())


def saved(directory, *args):
    with ocp.CheckpointManager(directory, item_names=["replay"]) as manager:
        manager.save(0, args=ocp.args.Composite(replay=Save(*args)))


def restored(directory, *args, **options):
    with ocp.CheckpointManager(directory, item_names=["replay"]) as manager:
        wanted = ocp.args.Composite(replay=Restore(*args, **options))
        return manager.restore(0, args=wanted)["replay"]


def stateful(*obs, **options):
    replay = Stateful(BUFFER, BUFFER.init(step()), **options)
    for x in obs:
        replay.add(step(x))
    return replay


@pytest.mark.jax_version
def test_the_item_is_an_ordinary_checkpoint(tmp_path):
    saved(tmp_path, BUFFER, filled(BUFFER, [step(0), step(1)]))
    for state, expected in [
        (restored(tmp_path, BUFFER, step()), [2, 2]),
        (restored(tmp_path, BUFFER, step(), continue_episodes=True), [2]),
        (jaxreplay.restore(tmp_path / "0/replay", BUFFER, step()), [2, 2]),
    ]:
        assert everything(BUFFER, state).data["next_obs"].tolist() == expected
    with pytest.raises(ValueError, match=r"`view\.n_step` is 2 in the file and 3 here"):
        restored(tmp_path, Buffer(8, view=Transitions(3), sampler=Prioritized()), step())


@pytest.mark.ci
@pytest.mark.slow
def test_three_seeds_that_are_killed_in_a_save_resume_bit_for_bit(tmp_path):
    def job(directory, *fatal_save):
        command = [sys.executable, Path(__file__).with_name("seeds_job.py"), tmp_path / directory]
        return subprocess.run([*command, *fatal_save], capture_output=True, text=True, timeout=600)

    unbroken, killed = job("unbroken"), job("killed", "3")
    assert (unbroken.returncode, killed.returncode) == (0, -signal.SIGKILL), unbroken.stderr
    assert list((tmp_path / "killed").glob("3*/replay*/*/head*"))
    assert job("killed").stdout == unbroken.stdout.replace("from 0", "from 2")


@pytest.mark.slow
def test_a_lone_item_with_64_bits(tmp_path):
    with enable_x64(), ocp.CheckpointManager(tmp_path) as manager:
        buffer = Buffer(4)
        manager.save(0, args=Save(buffer, buffer.add(buffer.init(0), 2**40)))
        manager.wait_until_finished()
        state = manager.restore(0, args=Restore(buffer, 0))
        assert everything(buffer, state).data.tolist() == [2**40]


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [(), (50, 51, 52)], ids=["new", "used"])
def test_a_stateful_goes_on_with_its_keys_its_allowance_and_its_checks(earlier, tmp_path):
    unbroken = stateful(0, 1, 2, 3, seed=3, samples_per_step=8)
    unbroken.sample(10)
    saved(tmp_path, unbroken)
    resumed = stateful(*earlier, samples_per_step=8)
    assert restored(tmp_path, resumed, step(), continue_episodes=True) is resumed
    with pytest.raises(ValueError, match="is not the `next_obs` of the step before"):
        resumed.add(step(53))
    for replay in (unbroken, resumed):
        replay.add(step(4))
    assert_same(resumed.sample(30), unbroken.sample(30))
    with pytest.raises(RuntimeError, match="allows 0 more"):
        resumed.sample(1)


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [(), (50, 51)], ids=["new", "used"])
def test_a_failed_restore_leaves_a_stateful_as_it_was(earlier, tmp_path):
    saved(tmp_path, buffer := Buffer(8), buffer.init(step()))
    replay = stateful(*earlier)
    with pytest.raises(ValueError, match="does not match"):
        restored(tmp_path, replay)
    saved(tmp_path / "stack", BUFFER, stack([BUFFER.init(step())] * 2))
    with pytest.raises(ValueError, match="holds a stack of states"):
        restored(tmp_path / "stack", replay)
    with pytest.raises(ValueError, match="`example` is not the one"):
        restored(tmp_path, replay, 0)
    with replay, replay.writer(0) as writer:
        writer.truncate()
        with pytest.raises(RuntimeError, match="Restore first"):
            restored(tmp_path, replay)
    replay.add(step(52))
    assert datasets.from_buffer(replay)["obs"].tolist() == [*earlier, 52]


@pytest.mark.slow
@pytest.mark.parametrize("is_new_process", [True, False])
def test_a_statefuls_archive_gets_each_step_once(is_new_process, tmp_path):
    replay = stateful(0, 1, archive=Archive(tmp_path / "steps"))
    saved(tmp_path / "run", replay)
    replay.extend(stack([step(2), step(3)]))
    if is_new_process:
        replay.close()
        replay = stateful(archive=Archive(tmp_path / "steps"))
    with restored(tmp_path / "run", replay, continue_episodes=True):
        replay.extend(stack([step(x) for x in range(2, 20)]))
    assert datasets.load_archive(tmp_path / "steps")["obs"].tolist() == list(range(20))


@pytest.mark.slow
def test_a_stateful_mixture_stays_on_its_device(tmp_path):
    mixture, device = Mixture({"a": Buffer(4), "b": Buffer(4)}), jax.devices()[-1]
    saved(tmp_path, mixture, {k: x.add(x.init(0), ord(k)) for k, x in mixture.buffers.items()})
    states = {name: x.init(0, device=device) for name, x in mixture.buffers.items()}
    batch = restored(tmp_path, Stateful(mixture, states)).sample(2, replace=False)
    assert (np.sort(batch.data).tolist(), batch.data.devices()) == ([97, 98], {device})


@pytest.mark.slow
def test_batches_that_were_drawn_ahead_are_dropped(tmp_path):
    saved(tmp_path, stateful(1, 2))
    replay = stateful(50, 51)
    batches = replay.batches(4)
    assert next(batches).data["obs"].tolist() == [50] * 4
    restored(tmp_path, replay, continue_episodes=True)
    assert [next(batches).data["obs"].tolist() for _ in range(3)] == [[1] * 4] * 3
    batches.close()


@pytest.mark.slow
def test_a_replicated_stateful_stays_so(tmp_path):
    saved(tmp_path, stateful(1, 2))
    both = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.sharding.PartitionSpec())
    batch = restored(tmp_path, Stateful(BUFFER, jax.device_put(BUFFER.init(step()), both))).sample(
        1
    )
    assert (batch.data["next_obs"].tolist(), batch.valid.devices()) == ([3], both.device_set)


def test_a_stateful_with_another_devices_layout_is_refused(use_layout, tmp_path):
    use_layout("cpu")
    saved(tmp_path, replay := stateful())
    use_layout("gpu")
    with pytest.raises(ValueError, match="was made for another kind of device"):
        restored(tmp_path, replay)
    assert len(replay) == 0


def test_missing_arguments():
    with pytest.raises(ValueError, match="a buffer with its `state`"):
        Save(BUFFER)
    with pytest.raises(ValueError, match="needs the `example`"):
        Restore(BUFFER)
