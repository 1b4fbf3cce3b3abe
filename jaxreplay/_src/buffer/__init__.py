"""The front end of every buffer, and the engine that runs it on one device.

The layers above import these names from here, and anything else from its own module.
"""

from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.config import Config, Pool
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.methods import engine_of
from jaxreplay._src.buffer.reading import Request
from jaxreplay._src.buffer.state import State
from jaxreplay._src.buffer.summaries import Spec
