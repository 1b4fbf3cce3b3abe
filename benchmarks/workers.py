"""Prepares several measurements at once, and then takes them one at a time.

Compiling for a GPU takes far longer than timing, so it is shared among the cores. Each measurement
has its own process, so one that crashes, hangs or runs out of memory costs only itself.
"""

import multiprocessing
import time
import traceback


class Failure(Exception):
    """Why there is no result. The last line of its text says it in short."""


def _work(prepare, pipe):
    try:
        measure = prepare()
        pipe.send("ready")
        pipe.recv()
        pipe.send(measure())
    except Exception:
        pipe.send(Failure(traceback.format_exc()))


class _Worker:
    def __init__(self, prepare):
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
        self.pipe, its_end = context.Pipe()
        self.process = context.Process(target=_work, args=(prepare, its_end), daemon=True)
        self.process.start()
        its_end.close()

    def answer(self, deadline, request=None):
        try:
            if request:
                self.pipe.send(request)
            is_in_time = self.pipe.poll(max(0, deadline - time.monotonic()))
            return self.pipe.recv() if is_in_time else Failure("out of time")
        except (EOFError, ConnectionError):
            self.stop()
            return Failure(f"its process died, with exit code {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join()


def _share_of_time(share, deadline):
    """An earlier deadline, so that a process that hangs leaves time for the others."""
    return deadline - (1 - share) * (deadline - time.monotonic())


def measure_in_turn(preparations, deadline):
    """Yields each name with its result or its `Failure`, in order, by `time.monotonic`'s deadline.

    A preparation is a picklable function that returns the function which measures. All the other
    processes are idle or gone while one measures.
    """
    if time.monotonic() >= deadline:
        yield from ((name, Failure("out of time")) for name in preparations)
        return
    workers, failures = {name: _Worker(prepare) for name, prepare in preparations.items()}, {}
    try:
        ready_by = _share_of_time(2 / 3, deadline)
        for name, worker in workers.items():
            if isinstance(answer := worker.answer(ready_by), Failure):
                failures[name] = answer
                worker.stop()
        for name, worker in workers.items():
            result = failures.get(name) or worker.answer(_share_of_time(2 / 3, deadline), "measure")
            worker.stop()
            yield name, result
    finally:
        for worker in workers.values():
            worker.stop()
