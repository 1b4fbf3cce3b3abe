"""A tree of sums, for drawing leaves in proportion to their mass."""

from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.samplers.sum_tree.base import SumTree
from jaxreplay._src.samplers.sum_tree.heap import HeapTree
from jaxreplay._src.samplers.sum_tree.levels import LevelTree


def empty_tree(num_leaves: int, platform: Platform) -> SumTree:
    kind = LevelTree if platform.saves_kernels else HeapTree
    return kind.empty(num_leaves, platform)
