"""Gives each archive of a `Stateful` its buffer's steps, before they can be overwritten."""

import contextlib
from collections.abc import Callable

from jaxreplay._src.archive.archive import Archive, end_run
from jaxreplay._src.stateful.owner import Owner


class Archiver:
    """Hold the owner's lock to call its methods."""

    def __init__(self, owner: Owner, archives: dict[str, Archive]):
        self._owner, self._buffers, self.archives = owner, owner.sources.buffers, archives
        # How many new steps an env is sure to keep, and a bound on how many aren't archived yet.
        self.room = {name: owner.sources.storage(name).always_held for name in archives}
        self._unarchived, self.refuses_steps = dict(self.room), False

    def before_adding(self, source: str, most_steps: int) -> None:
        """Archives the steps that could be evicted if one env of this buffer adds so many more."""
        if self.refuses_steps:
            raise ValueError(
                "This `Stateful` has closed its archive, or another has taken that over, so new "
                "steps would be missed. Go on with "
                "`Stateful(buffer, replay.state, archive=Archive(directory))`, or a dict of them."
            )
        if source not in self.archives:
            return
        if self._owner.is_forked_copy:
            raise RuntimeError(
                "This is a forked copy of a `Stateful`, whose archive belongs to the parent "
                "process. To add steps from here, get a `replay.writer` in the parent."
            )
        if self._unarchived[source] + most_steps > self.room[source]:
            self.catch_up(source)
        self._unarchived[source] += most_steps

    def for_each(self, action: Callable[[str], None]) -> None:
        """One archive's error doesn't keep steps from the others."""
        with contextlib.ExitStack() as stack:
            for source in self.archives:
                stack.callback(action, source)

    def catch_up(self, source: str) -> None:
        """If it raises, the steps still count as unarchived, so nothing can overwrite them."""
        if self._unarchived.get(source):
            self.archives[source].write(self._buffers[source], self._owner.states[source])
            self._unarchived[source] = 0

    def begin_run(self, source: str) -> None:
        """Tells the archive that the state has been replaced, and gives it the new one's steps."""
        if not self.refuses_steps:
            end_run(self.archives[source])
            self._unarchived[source] = self.room[source]
            self.catch_up(source)

    def flush(self, source: str) -> None:
        try:
            self.catch_up(source)
        finally:  # The steps that it has are good even if the state is lost.
            self.archives[source].flush()

    def close(self, source: str) -> None:
        try:
            self.flush(source)
        except OSError as error:
            error.add_note("The last steps are still in memory. Fix this, and call `close` again.")
            raise
        except RuntimeError:  # Steps or the state are gone, and no retry would bring them back.
            self._unarchived[source] = 0
            self.archives[source].close()
            raise
        self.archives[source].close()
