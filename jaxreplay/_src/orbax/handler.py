"""Lets Orbax save and restore a buffer, by giving it a directory for an ordinary checkpoint."""

from __future__ import annotations

from typing import Unpack

from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.jax_internals import with_current_x64
from jaxreplay._src.buffer import State
from jaxreplay._src.checkpoint.api import RestoreOptions, restore, save
from jaxreplay._src.datasets.common import import_optional
from jaxreplay._src.mixture.mixture import Replay, States
from jaxreplay._src.stateful.stateful import Stateful, restore_into

ocp: PyTree = import_optional("orbax.checkpoint", "orbax", "`jaxreplay.orbax`")


class _BufferHandler(ocp.CheckpointHandler):
    """It is not asynchronous, since the training loop donates the state once a save returns."""

    def save(self, directory: PathLike, args: Save) -> None:
        args._save(directory)

    def restore(self, directory: PathLike, args: Restore) -> PyTree:
        return args._restore(directory)

    @classmethod
    def typestr(cls) -> str:
        return "jaxreplay"  # Orbax writes this into its files.


@ocp.args.register_with_handler(_BufferHandler, for_save=True)
class Save(ocp.args.CheckpointArgs):
    """An argument for Orbax's `CheckpointManager.save` or `Composite`, which calls `save`.

    The manager's `save` returns once the buffer is written, so you may then donate the state. The
    item's directory is an ordinary checkpoint, which `restore` can open too.

    Args:
      buffer: a `Buffer`, a `Sharded`, a `Mixture` or a `Stateful`.
      state: as in `save`. A `Stateful` takes none, and also saves its random keys.
    """

    def __init__(self, buffer: Replay | Stateful, state: State | States | None = None):
        if isinstance(buffer, Stateful) != (state is None):
            raise ValueError("Pass `Save` a buffer with its `state`, or a `Stateful` without one.")
        self._buffer, self._state = buffer, state
        self._save = with_current_x64(self._write)  # Orbax calls it in a thread.

    def _write(self, directory: PathLike) -> None:
        if isinstance(self._buffer, Stateful):
            self._buffer.save(directory)
        elif self._state is not None:
            save(directory, self._buffer, self._state)

    def __repr__(self) -> str:
        return f"Save({type(self._buffer).__name__})"


@ocp.args.register_with_handler(_BufferHandler, for_restore=True)
class Restore(ocp.args.CheckpointArgs):
    """An argument for Orbax's `CheckpointManager.restore` or `Composite`, which calls `restore`.

    Args:
      buffer: as in `restore`. Or a `Stateful`, which takes on the saved state and random keys, and
        is returned. It keeps its own settings and device, and may have no open writer. Unless it
        is still empty, there must be room for both states. If another item of a `Composite` then
        fails, it stays restored.
      example: as in `restore`. A `Stateful` needs none.
      **options: `device`, `keep_newest` and `continue_episodes`, as in `restore`.
    """

    def __init__(
        self, buffer: Replay | Stateful, example: PyTree = None, **options: Unpack[RestoreOptions]
    ):
        if example is None and not isinstance(buffer, Stateful):
            raise ValueError("`Restore` needs the `example` that was given to `init`. Pass it.")
        self._buffer, self._example, self._options = buffer, example, options

    def _restore(self, directory: PathLike) -> PyTree:
        if isinstance(self._buffer, Stateful):
            return restore_into(self._buffer, directory, self._example, **self._options)
        return restore(directory, self._buffer, self._example, **self._options)

    def __repr__(self) -> str:
        return f"Restore({type(self._buffer).__name__})"
