"""Where the values of steps are kept."""

from jaxreplay._src.storage.columns import BaseCodec, Codecs, Column
from jaxreplay._src.storage.frame_stream import FrameStream, Stacking
from jaxreplay._src.storage.part import Saved, nothing_to_save
from jaxreplay._src.storage.storage import Marks, Storage, StoredSteps
