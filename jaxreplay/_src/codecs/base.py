"""What every codec provides, and the checks on a buffer's `codecs` argument."""

import abc
from collections.abc import Mapping

from jaxreplay._src.base import PyTree
from jaxreplay._src.steps import Schema
from jaxreplay._src.storage.columns import Column
from jaxreplay._src.storage.layout import Codecs


class BaseCodec(abc.ABC):
    """A codec changes how a column is stored. Subclassing is not part of the API."""

    # Whether it needs `obs` and `next_obs` in one column. Otherwise each gets its own.
    joins_next = False

    def next_field_of(self, schema: Schema, name: str) -> str | None:
        """Returns the field that holds the next value of the field `name`, if this codec knows."""
        return None

    @abc.abstractmethod
    def apply(self, column: Column) -> Column:
        """Returns `column` with this codec at the end of its chain, or raises if it can't be."""


def parse_codecs(codecs: PyTree) -> Codecs:
    """Checks the `codecs` argument, and returns it as hashable pairs, which it accepts too."""
    is_parsed = isinstance(codecs, tuple) and all(isinstance(pair, tuple) for pair in codecs)
    if not (codecs is None or is_parsed or isinstance(codecs, Mapping)):
        raise ValueError(
            f"`codecs` must map fields to codecs, as in {{'obs': FrameStack(4)}}, got {codecs!r}."
        )
    parsed = []
    for key, value in dict(codecs or {}).items():
        path = tuple(map(str, key)) if isinstance(key, tuple) else (str(key),)
        chain = tuple(value) if isinstance(value, tuple | list) else (value,)
        if not path or not all(isinstance(codec, BaseCodec) for codec in chain):
            raise ValueError(
                f"`codecs[{key!r}]` must be a codec, such as `Cast(jnp.float16)`, or a tuple of "
                f"codecs, under a field's name or path. Got {value!r}."
            )
        parsed.append((path, chain))
    return tuple(sorted(parsed, key=lambda pair: pair[0]))
