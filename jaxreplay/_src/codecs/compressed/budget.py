"""Turns a compression ratio into a number of nodes, and the nodes that data uses into a ratio."""

import dataclasses
import math

import numpy as np

from jaxreplay._src.codecs.compressed.store import TreeShape

_WINDOWS_IN_A_RING = 8  # A wider window shares more nodes, but its oldest lap holds no step.


@dataclasses.dataclass(frozen=True)
class NodeBudget:
    """The memory of one env."""

    ratio: float
    tree: TreeShape
    num_steps: int
    plain_bytes: int  # What the field would take without compression.
    index_bytes: int  # What the roots, and the steps' records, take.

    @property
    def _node_bytes(self) -> float:
        """With its share of the hash table, which has a 4-byte bucket for every second node."""
        return 4 * self.tree.words + 2 / _WINDOWS_IN_A_RING

    @property
    def length(self) -> int:
        """The nodes in the ring: those that the ratio pays for, and those of one more step."""
        paid_for = (self.plain_bytes / self.ratio - self.index_bytes) / self._node_bytes
        return int(paid_for) + self.tree.step_nodes

    @property
    def window(self) -> int:
        return max(min(self.length // _WINDOWS_IN_A_RING, self.tree.widest_window), 1)

    def widest_window_at(self, num_steps: int) -> int:
        """At least the window of a longer ring, of `num_steps`, at this ratio or a higher one."""
        # Memory grows at most in proportion, but for the frames of one more episode's first stack.
        length = math.ceil((self.length + 1) * num_steps / self.num_steps) + self.tree.step_nodes
        return max(min(length // _WINDOWS_IN_A_RING, self.tree.widest_window), 1)

    def ratio_that_holds(self, num_nodes: float) -> float:
        """The highest ratio at which the stored steps may take this many nodes."""
        window = min(num_nodes / (_WINDOWS_IN_A_RING - 1), self.tree.widest_window)
        paid_for = max(num_nodes + window + 1 - self.tree.step_nodes, 0)
        return self.plain_bytes / (paid_for * self._node_bytes + self.index_bytes)

    def advice(self, nodes: np.ndarray, steps: np.ndarray) -> str:
        """Describes the ratio achieved, given the nodes that each env's recent steps took."""
        if not steps.any():
            return f"compressed, with room for a ratio of {self.ratio:g}"
        per_step = nodes[steps > 0] / steps[steps > 0]
        # The room for one more step comes on top of the ratio, and would flatter a small buffer.
        mean = self.ratio_that_holds(self.num_steps * per_step.mean() + self.tree.step_nodes)
        worst = self.ratio_that_holds(self.num_steps * per_step.max())
        text = f"compresses {rounded_down(mean):g} times, with room for a ratio of {self.ratio:g}"
        if worst >= self.ratio:
            return text
        safe = rounded_down(0.9 * worst)
        fix = f"use Compressed({safe:g})" if safe > 1 else "remove Compressed"
        return f"{text}. Old steps leave early: {fix}"


def rounded_down(ratio: float) -> float:
    return math.floor(10 * ratio) / 10
