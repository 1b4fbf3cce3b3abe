"""Samples batches in a thread, before they are asked for."""

import _thread
import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from jaxreplay._src.base.jax_internals import with_current_x64
from jaxreplay._src.host import interrupts
from jaxreplay._src.host.finalizers import BackgroundThread
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.programs import PackedBatch
from jaxreplay._src.stateful.sampling import Attempt
from jaxreplay._src.stateful.waiting import Deadline, NotYet
from jaxreplay._src.steps import Batch

# Long enough for a call that is compiling. With no limit, a thread that holds the lock could hang.
_STOP_SECONDS = 10


class _Worker(BackgroundThread):
    """Puts batches in `ready` while there is `room`. An error goes there too, and stops it."""

    def __init__(self, owner: Owner, attempt: Attempt, ahead: int):
        super().__init__(
            target=with_current_x64(self._work), name="jaxreplay-prefetch", daemon=True
        )
        # A `SimpleQueue` can wait for ever if a signal comes just as its timeout ends.
        self.ready: queue.Queue[tuple[Batch, int] | Exception] = queue.Queue()
        self.room, self.is_stopped = threading.Semaphore(ahead), False
        # Set to the timeout once the consumer has waited that long.
        self.overdue_by: float | None = None
        self.handing_over = threading.Lock()  # Keeps `overdue_by` from outliving its batch.
        self._owner, self._attempt, self._deadline = owner, attempt, Deadline(owner, True, None)

    def _produce(self) -> Batch | PackedBatch | None:
        try:
            return None if self.is_stopped else self._attempt()
        except NotYet as reason:
            if self.overdue_by is not None:
                raise TimeoutError(f"Gave up after {self.overdue_by:g} s. {reason}") from None
            raise

    def _work(self) -> None:
        try:
            while self.room.acquire() and not self.is_stopped:
                with self._owner:
                    drawn = self._deadline.retry(self._produce)
                    times_replaced = self._owner.times_replaced
                if drawn is not None:
                    batch = self._owner.transfers.to_learner(drawn)  # While others may write.
                    with self.handing_over:
                        self.ready.put((batch, times_replaced))
                        self.overdue_by = None
        except Exception as error:
            self.ready.put(error)


class Prefetched(Generator[Batch, None, None]):
    """Yields the results of `attempt` for ever, computing at most `ahead` of them in advance.

    An error is raised in the place of its batch. The timeout counts only while the consumer is
    waiting. This is a class because the first Ctrl-C would end a generator function for good.
    """

    def __init__(self, owner: Owner, attempt: Attempt, ahead: int, timeout: float | None):
        self._owner, self._lock, self._timeout = owner, owner.lock, timeout
        self._worker = _Worker(owner, attempt, ahead)

    @interrupts.held
    def send(self, value: None) -> Batch:
        worker, start = self._worker, time.monotonic()
        if worker.ident is None and not worker.is_stopped:
            worker.start()
        while not worker.is_stopped:
            self._owner.raise_reported()
            with contextlib.suppress(queue.Empty):
                result = worker.ready.get(timeout=interrupts.LONGEST_WAIT)
                if isinstance(result, Exception):
                    self.close()
                    raise result
                worker.room.release()
                batch, times_replaced = result
                if times_replaced == self._owner.times_replaced:  # Else it predates a restore.
                    return batch
            interrupts.deliver()
            if self._timeout is not None and time.monotonic() - start >= self._timeout:
                with self._lock, worker.handing_over:
                    if worker.ready.empty():
                        worker.overdue_by = self._timeout
                        self._lock.notify_all()
        raise StopIteration

    def throw(self, *error: Any) -> Batch:
        self.close()
        return super().throw(*error)

    @interrupts.held
    def close(self) -> None:
        worker = self._worker
        worker.is_stopped = True
        if worker.is_alive() and worker is not threading.current_thread():
            worker.room.release()
            with self._lock:
                self._lock.notify_all()
            worker.join(timeout=_STOP_SECONDS)

    def __del__(self, python_is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            if not python_is_exiting():  # At exit, the modules' globals may already be gone.
                self.close()
        except KeyboardInterrupt:  # Python ignores exceptions here, so the Ctrl-C is sent again.
            threading.Timer(0.01, _thread.interrupt_main).start()
