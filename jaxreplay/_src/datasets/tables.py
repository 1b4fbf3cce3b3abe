"""Loads steps from named arrays: dicts, `.npz` files and HDF5 files."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from jaxreplay._src.archive.npy import MAX_BYTES, Budget
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.settings import field_names, one_of, whole_number
from jaxreplay._src.datasets.flags import Ending
from jaxreplay._src.datasets.sources import Reader
from jaxreplay._src.datasets.steps import build_steps


def load(
    source: PathLike | Mapping[str, PyTree] | Sequence[PathLike | Mapping[str, PyTree]],
    *,
    rename: Mapping[str, str | None] | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    time_limit: int | None = None,
    lagged: str | Sequence[str] = (),
    max_bytes: float = MAX_BYTES,
) -> dict[str, PyTree]:
    """Loads steps from named arrays in time order, as D4RL and most training scripts save them.

    Common names are recognized, such as `nobs`, or the `observations`, `terminals` and `timeouts`
    of D4RL ([Fu et al., 2020](https://arxiv.org/abs/2004.07219)). So are the usual ways to mark
    episodes, such as `episode_starts`, `is_last` or `episode_ends`. Where the data can be read in
    two ways, a warning or an error names the argument that settles it.

    If the data has no next observations, they are taken from `obs`, which may then have one extra
    row at the very end or after each episode. Where an episode's final observation is missing, a
    terminated step gets its own `obs` as `next_obs`, and a truncated step is left out.

    Args:
      source: a dict of arrays, which may be nested, or the path of an `.npz` or HDF5 file. Episodes
        may also be stored apart: as a list of those, as a folder of files, or as groups such as
        `data/demo_3`. Files in a folder and groups are read in numeric order.
      rename: maps the source's field names to new names, or to None to leave a field out. Besides
        the standard names, use `"done"` for a flag that marks both kinds of episode end, and
        `"episode"` for an episode id. For episodes stored apart, these are the names within one.
      ends: whether episode ends are terminations or truncations, if the data has only one marker
        for them, such as `done` or `terminated`.
      time_limit: an alternative to `ends`. Episodes of this many steps are marked as truncated, and
        shorter ones as terminated.
      lagged: the fields whose row `i` belongs to the step that led to observation `i`, so that each
        episode's first row of them is a dummy, and its last row holds its final observation.
      max_bytes: the most memory that the files' arrays may take in total. The default is 16 GiB.

    Returns:
      A dict of `obs`, `next_obs`, the bool flags `terminated` and `truncated`, and whichever of
      `action`, `reward` and extra fields the source has, all with leading shape `[T]`. If the last
      episode is unfinished, it is marked as truncated.

    Raises:
      ValueError: if a field is missing or ambiguous, if the fields differ in length, if the data
        doesn't tell terminations from truncations, or if a file is damaged or too large.
      TypeError: if a standard field is not numeric.

    Examples:
      >>> data = {"observations": [0.0, 1.0, 2.0], "rew": [[5.0], [6.0]], "done": [0, 1]}
      >>> steps = load(data, ends="terminated")
      >>> steps["next_obs"], steps["reward"], steps["terminated"]
      (array([1., 2.]), array([5., 6.]), array([False,  True]))

      >>> episodes = [{"obs": [0, 1, 2], "action": [0, 7, 8]}, {"obs": [10, 11], "action": [0, 9]}]
      >>> steps = load(episodes, ends="truncated", lagged=("action",))
      >>> steps["next_obs"], steps["action"], steps["truncated"]
      (array([ 1,  2, 11]), array([7, 8, 9]), array([False,  True,  True]))
    """
    one_of("ends", ends, ("terminated", "truncated", None))
    if time_limit is not None:
        time_limit = whole_number("time_limit", time_limit)
        if ends is not None:
            raise ValueError("`ends` and `time_limit` both say how episodes end. Pass only one.")
    lagged, notes = field_names("lagged", lagged), list[str]()
    reader = Reader(rename, Budget(max_bytes), notes)
    try:
        parts = reader.read(source)
        steps = build_steps(parts, Ending(ends, time_limit), notes, lagged, reader.rename.values())
    except ValueError as error:
        for note in dict.fromkeys(notes):  # One of them may be the cause.
            error.add_note(note)
        raise
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=2)
    return steps
