"""Loaders for offline data.

Each returns the steps in time order, as a dict of arrays with leading shape `[T]` that can be
passed to `Buffer.extend`. A Vault's have leading shape `[T, envs]`. Missing files raise
`FileNotFoundError`. Data that is damaged, ambiguous or larger than `max_bytes` raises `ValueError`.
"""

from jaxreplay._src.datasets.archives import load_archive
from jaxreplay._src.datasets.buffers import from_buffer
from jaxreplay._src.datasets.chunking import chunks
from jaxreplay._src.datasets.dopamine import load_dopamine
from jaxreplay._src.datasets.loader.load import load
from jaxreplay._src.datasets.minari_episodes import load_minari
from jaxreplay._src.datasets.streaming import stream
from jaxreplay._src.datasets.vaults import load_vault

__all__ = [
    "chunks",
    "from_buffer",
    "load",
    "load_archive",
    "load_dopamine",
    "load_minari",
    "load_vault",
    "stream",
]
