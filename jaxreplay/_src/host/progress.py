"""A progress bar for reading and writing large files."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import jax

_LEAST_FOR_A_BAR = 2**25  # Bytes.


@contextlib.contextmanager
def progress_bar(verb: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that moves a bar on by some bytes, on a terminal or in a notebook."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    if not is_watched or total_bytes < _LEAST_FOR_A_BAR or jax.process_index():
        yield lambda nbytes: None
        return
    from tqdm.auto import tqdm  # In a notebook this loads the widgets, which is slow.

    with tqdm(desc=verb, total=total_bytes, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update
