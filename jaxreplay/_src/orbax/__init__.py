"""Checkpoints as items of an Orbax checkpoint."""
