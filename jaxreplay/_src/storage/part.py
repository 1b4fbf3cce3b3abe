"""What samplers and holders have in common: each owns a part of the state, which nobody else opens.

A part is any pytree of arrays. An array that grows with the capacity must have two or more axes,
since vectors and scalars are treated as small and get packed together. A part's class may refine
the defaults below, with properties of the same names.
"""

import jax

from jaxreplay._src.base import Array, PyTree

# What a part keeps in a checkpoint, under names that are part of the file format.
Saved = dict[str, PyTree]


def large_arrays(part: PyTree, num_stacked: int) -> list[Array]:
    """The arrays that `find_copies` watches, in a state with so many extra leading axes.

    They must be all zeros in a new state, since `init` makes them again on huge pages.
    """
    wide = [leaf for leaf in jax.tree.leaves(part) if len(leaf.shape) > 1 + num_stacked]
    return getattr(part, "large_arrays", wide)


def results_of_write(part: PyTree) -> PyTree:
    """Arrays that depend on all that the last write read. The next write waits for them."""
    return getattr(part, "results_of_write", part)


def nothing_to_save(owner: object, part: PyTree) -> Saved:
    """For a part without arrays. One that has some must not be restored as zeros."""
    if jax.tree.leaves(part):
        raise NotImplementedError(
            f"{type(owner).__name__} has arrays of its own, but doesn't say how to save them. "
            "Give it `save_chunk` and `load_chunk`."
        )
    return {}
