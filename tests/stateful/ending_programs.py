"""Processes that end without `close`, or run out of something. Each is a function's name.

python tests/stateful/ending_programs.py NAME DIRECTORY
"""

# Before JAX, so that its exit handler runs after JAX has shut down.
import multiprocessing.util  # isort: skip

import atexit
import contextlib
import os
import resource
import sys
import warnings
from multiprocessing.heap import Arena

import numpy as np

from jaxreplay import Archive, Buffer, Stateful, datasets

KEPT = []


def record(directory):
    """Of 500 steps, some are in the archive's memory, some in the state and some on their way."""
    buffer = Buffer(64)
    archive = Archive(directory)
    replay = Stateful(
        buffer, buffer.init({"x": 0}), archive=archive, samples_per_step=1, max_lag=400
    )
    replay.extend({"x": np.arange(489)})
    replay.add({"x": 489})
    (writer := replay.writer(0)).extend({"x": np.arange(490, 500)})
    assert replay.span()[1] == 490
    KEPT.extend([replay, writer])


def raises(directory):
    record(directory)
    raise ValueError("The loss is NaN.")


def in_a_child(directory):
    child = multiprocessing.get_context("forkserver").Process(target=record, args=[directory])
    child.start()
    child.join()


def forks(directory):
    parent = os.getpid()
    # It runs after the library's exit handlers, and before JAX's, which crashes in a fork.
    atexit.register(lambda: os.getpid() == parent or os._exit(0))
    record(directory)
    files = os.listdir(directory)
    warnings.simplefilter("ignore")  # JAX warns of every fork.
    with KEPT[0], KEPT[0]._owner.lock:  # So that the fork finds no other thread inside.
        if not (child := os.fork()):
            with contextlib.suppress(RuntimeError):
                KEPT[0].add({"x": -1}, mask=False)
                os._exit(1)  # A step must be refused here, since no archive would get it.
            sys.exit()  # This leaves the block, and runs the exit handlers.
        assert os.waitpid(child, 0)[1] == 0
        assert os.listdir(directory) == files


def check_that_only_a_newcomer_is_refused(directory, limits, words):
    buffer = Buffer(200, num_envs=2)
    with Stateful(buffer, buffer.init({"x": 0}), archive=Archive(directory)) as replay:
        (first := replay.writer(0)).add({"x": 0})
        newcomer, count = replay.writer(1), 1
        replay.num_items()
        for limit in limits:
            with limit:
                try:
                    newcomer.add({"x": -1})
                    sys.exit("The newcomer was let in.")
                except RuntimeError as error:
                    message = str(error)
                assert words in message, message
                first.add({"x": count})
                count += 1
                assert replay.num_items() == count
        newcomer.add({"x": 99})
    assert sorted(datasets.load_archive(directory)["x"].tolist()) == [*range(count), 99]


@contextlib.contextmanager
def limited(kind, number):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (number, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def free_descriptors(number):
    with limited(resource.RLIMIT_NOFILE, 200), contextlib.ExitStack() as stack:
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(stack.enter_context(open(os.devnull)))
        for file in taken[:number]:
            file.close()
        yield


def few_descriptors(directory):
    # The newcomer takes one. The learner then fails at each of the five that it needs.
    limits = map(free_descriptors, range(1, 6))
    check_that_only_a_newcomer_is_refused(directory, limits, "ulimit -n")


@contextlib.contextmanager
def full_shared_memory():
    """As in a full tmpfs, a mapping succeeds, but using it gives SIGBUS, and writes fail."""
    create = Arena.__init__

    def without_pages(arena, *args):
        create(arena, *args)
        os.ftruncate(arena.fd, 0)
        stack.enter_context(limited(resource.RLIMIT_FSIZE, 0))

    Arena.__init__ = without_pages
    with contextlib.ExitStack() as stack:
        yield
    Arena.__init__ = create


def no_shared_memory(directory):
    check_that_only_a_newcomer_is_refused(directory, [full_shared_memory()], "--shm-size")


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
