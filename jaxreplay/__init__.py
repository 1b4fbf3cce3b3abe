"""Replay buffers for reinforcement learning, native to JAX."""

import importlib
from typing import TYPE_CHECKING

from jaxreplay import datasets, plot
from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.buffer import Buffer, Sharded, State
from jaxreplay._src.checkpoint.api import restore, save
from jaxreplay._src.codecs.cast import Cast
from jaxreplay._src.codecs.compressed.codec import Compressed
from jaxreplay._src.codecs.frame_stack import FrameStack
from jaxreplay._src.codecs.general import Codec
from jaxreplay._src.codecs.shared_next import SharedNext
from jaxreplay._src.find_copies.find_copies import find_copies
from jaxreplay._src.mixture.mixture import Mixture
from jaxreplay._src.samplers.prioritized import Prioritized
from jaxreplay._src.samplers.recent import Recent
from jaxreplay._src.samplers.return_priority import ReturnPriority
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.stateful.stateful import Stateful
from jaxreplay._src.steps import Batch, Fields, Index
from jaxreplay._src.steps.returns import discounted_returns, n_step_returns
from jaxreplay._src.views.episodes import Episodes
from jaxreplay._src.views.hindsight import Hindsight
from jaxreplay._src.views.sequences import Sequences
from jaxreplay._src.views.steps import Steps
from jaxreplay._src.views.transitions import Transitions

if TYPE_CHECKING:
    from jaxreplay import orbax as orbax
    from jaxreplay import ray as ray
else:

    def __getattr__(name: str) -> object:
        if name in ("orbax", "ray"):  # Those libraries are optional, and slow to import.
            return importlib.import_module(f"jaxreplay.{name}")
        raise AttributeError(f"module 'jaxreplay' has no attribute {name!r}")


__version__ = "0.2.0"

__all__ = [
    "Archive",
    "Batch",
    "Buffer",
    "Cast",
    "Codec",
    "Compressed",
    "Episodes",
    "Fields",
    "FrameStack",
    "Hindsight",
    "Index",
    "Mixture",
    "Prioritized",
    "Recent",
    "ReturnPriority",
    "Sequences",
    "Sharded",
    "SharedNext",
    "State",
    "Stateful",
    "Steps",
    "Transitions",
    "Uniform",
    "datasets",
    "discounted_returns",
    "find_copies",
    "n_step_returns",
    "plot",
    "restore",
    "save",
]
