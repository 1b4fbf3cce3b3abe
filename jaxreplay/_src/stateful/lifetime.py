"""Ends a `Stateful`: its writers' last steps go into the buffer, and then into its archives."""

from collections.abc import Callable

from jaxreplay._src.archive.archive import attach
from jaxreplay._src.base.jax_internals import without_mesh
from jaxreplay._src.host import interrupts
from jaxreplay._src.stateful.actors.receiver import Receiver
from jaxreplay._src.stateful.archiver import Archiver
from jaxreplay._src.stateful.owner import Owner


class Lifetime:
    """Apart from `Stateful`, so that it can finish once that has been garbage-collected."""

    def __init__(self, owner: Owner, archiver: Archiver):
        self._owner, self._archiver = owner, archiver
        self.receiver: Receiver | None = None  # Serves the writers in other processes.
        for archive in archiver.archives.values():
            attach(archive, self._hand_over)
        archiver.for_each(archiver.catch_up)

    def catch_up(self) -> None:
        """Adds the steps that writers have sent. Hold the lock to call it."""
        if self.receiver is not None:
            self.receiver.catch_up()

    def _take_last_steps(self, then: Callable[[str], None]) -> None:
        try:
            if self.receiver is not None:
                self.receiver.close()
        finally:
            self._archiver.refuses_steps = bool(self._archiver.archives)
            try:
                self._archiver.for_each(then)
            finally:
                self._owner.raise_reported()

    def close(self) -> None:
        """It takes only the lock, since it must work even if the state is lost."""
        owner, receiver = self._owner, self.receiver
        try:
            with owner.lock:
                owner.times_closed, owner.is_closed = owner.times_closed + 1, True
                owner.lock.notify_all()
                self._take_last_steps(self._archiver.close)
        finally:
            if receiver is not None:
                receiver.stop()

    def _hand_over(self) -> None:
        if not (self._owner.is_closed or self._owner.is_forked_copy):
            self._flush()

    @interrupts.held
    def _flush(self) -> None:
        """The archives stay open, since another `Stateful` may have them."""
        if self._archiver.archives:
            with without_mesh(), self._owner.lock:  # The learner may have set one.
                self._take_last_steps(self._archiver.flush)
        self._owner.raise_reported()

    def finish(self) -> None:
        """For a `Stateful` that is gone."""
        try:
            self._flush()
        finally:
            if self.receiver is not None:
                self.receiver.stop()
