"""A buffer: its methods check their arguments, and call an operation with the buffer's engine."""

from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.engine import Engine, Pool, Request
from jaxreplay._src.buffer.methods import engine_of
from jaxreplay._src.buffer.operations import operation
from jaxreplay._src.buffer.sharded import Sharded
from jaxreplay._src.buffer.state import State
from jaxreplay._src.buffer.summaries import Spec
