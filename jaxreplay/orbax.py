"""Arguments with which Orbax's `CheckpointManager` holds a buffer beside the agent."""

from jaxreplay._src.orbax.handler import Restore, Save

__all__ = ["Restore", "Save"]
