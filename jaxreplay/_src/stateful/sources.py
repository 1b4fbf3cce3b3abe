"""Works out which buffers a call on a `Stateful` is meant for."""

from collections.abc import Hashable, Mapping

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.base import PyTree
from jaxreplay._src.buffer import State
from jaxreplay._src.mixture.mixing import index_of
from jaxreplay._src.mixture.mixture import ALONE, Mixture, Replay, as_passed, named_buffers
from jaxreplay._src.mixture.shares import most_rows
from jaxreplay._src.steps import Index, inputs


class Sources:
    """The buffers of a mixture by key, or a single buffer under the key `ALONE`."""

    def __init__(self, replay: Replay):
        self.replay, self.buffers = replay, named_buffers(replay)
        self._is_mixture = isinstance(replay, Mixture)

    def one(self, source: str | None) -> str:
        """Checks the `source` of a call that works on one buffer, and returns that one's key."""
        key = ALONE if source is None else source
        if isinstance(key, Hashable) and key in self.buffers:
            return key
        if not self._is_mixture:
            raise ValueError(f"`source` is only for a `Mixture`, got {source!r}. Remove it.")
        raise ValueError(
            f"`source` must be the key of one of the mixture's buffers, got {source!r}. Pass "
            f"{' or '.join(f'`source={name!r}`' for name in self.buffers)}."
        )

    def one_or_all(self, source: str | None) -> str | None:
        return None if source is None else self.one(source)

    def choose(self, source: str | None, states: dict[str, State]) -> tuple[Replay, PyTree]:
        """Returns one buffer, or with None the whole, and the state that its methods take."""
        if source is None:
            return self.replay, as_passed(self.replay, states)
        return self.buffers[self.one(source)], states[source]

    def needs(self, source: str | None, size: int, replace: bool) -> dict[str, int]:
        """The buffers that a batch comes from, each with the fewest items that it must have."""
        shares = dict(getattr(self.replay, "shares", None) or {})
        if source is not None or not shares:
            return dict.fromkeys(self.buffers if source is None else [self.one(source)], 0)
        rows = zip(shares, most_rows(list(shares.values()), size), strict=True)
        return {name: 1 if replace else number for name, number in rows if number}

    def indices(self, index: Index, source: str | None) -> dict[str, Index]:
        """Checks `index`, and returns one for each buffer that the call is meant for."""
        names_sources = source is None or getattr(index, "source", None) is not None
        if not (self._is_mixture and names_sources):
            return {self.one(source): inputs.index(index)}
        index, source = inputs.index(index, of_mixture=True), self.one_or_all(source)
        return {n: index_of(index, i) for i, n in enumerate(self.buffers) if source in (None, n)}

    def archives(self, archive: object) -> dict[str, Archive]:
        """Checks the `archive` argument, and returns the archives by key."""
        if archive is None:
            return {}
        found = archive if isinstance(archive, Mapping) else {ALONE: archive}
        is_usable = all(n in self.buffers and isinstance(x, Archive) for n, x in found.items())
        if not is_usable or len(set(found.values())) < len(found):
            example = f"{{{next(iter(self.buffers))!r}: Archive(directory)}}"
            wanted = f"a dict with a different archive for each key, such as `{example}`"
            wanted = wanted if self._is_mixture else "an `Archive(directory)`"
            raise ValueError(f"`archive` must be {wanted}, got {archive!r}.")
        return dict(found)
