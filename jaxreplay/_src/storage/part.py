"""What samplers and holders have in common: each owns a piece of the buffer's state."""

import jax

from jaxreplay._src.base import Array, PyTree

# What a part keeps in a checkpoint, under names that are part of the file format.
Saved = dict[str, PyTree]


class Part:
    """Owns a pytree of arrays in the state. Other code passes that around, and never opens it.

    An array that grows with the capacity must have two or more axes, since vectors and scalars
    are treated as small and get packed together.
    """

    def large_arrays(self, state: PyTree) -> list[Array]:
        """The arrays that must be updated in place, which `find_copies` watches."""
        return [leaf for leaf in jax.tree.leaves(state) if leaf.ndim > 1]

    def results_of_write(self, state: PyTree) -> PyTree:
        """Arrays that depend on all that the last write read. The next write waits for them."""
        return state

    def nothing_to_save(self, state: PyTree) -> Saved:
        """For a part without arrays. One that has some must not be restored as zeros."""
        if jax.tree.leaves(state):
            raise NotImplementedError(
                f"{type(self).__name__} has arrays of its own, but doesn't say how to save them. "
                "Give it `save_chunk` and `load_chunk`."
            )
        return {}
