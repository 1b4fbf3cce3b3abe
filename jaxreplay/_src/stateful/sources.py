"""Finds which buffers a call on a `Stateful` is meant for."""

from collections.abc import Hashable, Mapping

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.base.arrays import with_axes
from jaxreplay._src.mixture.mixing import Member, index_of
from jaxreplay._src.mixture.mixture import ALONE, Mixture, Replay, States, named_buffers
from jaxreplay._src.steps import Index, inputs
from jaxreplay._src.storage import Storage


class Sources:
    """The buffers of a mixture by key, or a single buffer under the key `ALONE`."""

    def __init__(self, replay: Replay, members: list[Member]):
        self.replay, self.buffers = replay, named_buffers(replay)
        self.engines = {member.name: member.engine for member in members}
        # Only their shapes and dtypes, for checking arguments without the lock.
        self.abstract_states = {m.name: with_axes((), m.state) for m in members}
        self.is_mixture = isinstance(replay, Mixture)

    def storage(self, source: str) -> Storage:
        return self.engines[source].storage(self.abstract_states[source])

    def one(self, source: str | None) -> str:
        """Checks the `source` of a call that works on one buffer, and returns that one's key."""
        key = ALONE if source is None else source
        if isinstance(key, Hashable) and key in self.buffers:
            return key
        if not self.is_mixture:
            raise ValueError(f"`source` is only for a `Mixture`, got {source!r}. Remove it.")
        raise ValueError(
            f"`source` must be the key of one of the mixture's buffers, got {source!r}. Pass "
            f"{' or '.join(f'`source={name!r}`' for name in self.buffers)}."
        )

    def members(self, source: str | None, states: States) -> list[Member]:
        """Returns one buffer, or with None all."""
        names = self.buffers if source is None else [self.one(source)]
        return [Member(name, self.engines[name], states[name]) for name in names]

    def indices(self, index: Index, source: str | None) -> dict[str, Index]:
        """Checks `index`, and returns one for each buffer that the call is meant for."""
        if not self.is_mixture or (source is not None and getattr(index, "source", None) is None):
            return {self.one(source): inputs.index(index)}
        index = inputs.index(index, of_mixture=True)
        names = self.buffers if source is None else [self.one(source)]
        return {n: index_of(index, i) for i, n in enumerate(self.buffers) if n in names}

    def archives(self, archive: object) -> dict[str, Archive]:
        """Checks the `archive` argument, and returns the archives by key."""
        if archive is None:
            return {}
        found = archive if isinstance(archive, Mapping) else {ALONE: archive}
        is_usable = all(n in self.buffers and isinstance(x, Archive) for n, x in found.items())
        if not is_usable or len(set(found.values())) < len(found):
            example = f"{{{next(iter(self.buffers))!r}: Archive(directory)}}"
            wanted = f"a dict with a different archive for each key, such as `{example}`"
            wanted = wanted if self.is_mixture else "an `Archive(directory)`"
            raise ValueError(f"`archive` must be {wanted}, got {archive!r}.")
        return dict(found)
