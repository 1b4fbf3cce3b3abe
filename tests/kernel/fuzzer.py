"""Runs recorded calls of the kernel on hostile values. Start it with the sanitizers preloaded.

python fuzzer.py LIBRARY CALLS SECONDS [--too-short]

Each buffer is an allocation of exactly its size, so the sanitizer sees any access outside it.
"""

import ctypes
import itertools
import pickle
import sys
import time
from pathlib import Path

import numpy as np

FLOATS = np.float32([0, -1, 1, 1e-40, 1e-6, 3e38, np.inf, -np.inf, np.nan]).view(np.int32)
INTEGERS = np.int32([0, 1, -1, 2, -2, 2**30, 2**30 + 1, 2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31])

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
libc.free.argtypes = [ctypes.c_void_p]


def corrupted(data, sizes, random):
    """Replaces none, a few or all of the words with edge cases, near misses or noise."""
    words = np.frombuffer(data + bytes(-len(data) % 4), np.int32).copy()
    places = np.flatnonzero(random.random(len(words)) < random.choice([0, 0, 0.02, 0.3, 1]))
    near_sizes = random.choice(sizes, len(places)) * random.integers(-1, 3, len(places))
    choices = [
        random.choice(FLOATS, len(places)),
        random.choice(INTEGERS, len(places)),
        near_sizes + random.integers(-2, 3, len(places)),
        words[places] + random.integers(-40, 40, len(places)),
        random.integers(-(2**31), 2**31, len(places)),
    ]
    words[places] = choices[random.integers(len(choices))].astype(np.int32)
    return words.tobytes()[: len(data)]


def run(library, call, random, is_too_short):
    table, operands, written, result_sizes, sizes = call
    pointers = []
    for data in operands:
        data = corrupted(data, sizes, random)
        pointers.append(libc.malloc(len(data)))
        ctypes.memmove(pointers[-1], data, len(data))
    results = [libc.malloc(max(size - is_too_short, 0)) for size in result_sizes]
    buffers = [*pointers, *(pointers[i] for i in written), *results]
    for _ in range(random.integers(1, 4)):  # A write then starts from what it has made of that.
        library.jaxreplay_run(table, (ctypes.c_void_p * len(buffers))(*buffers))
    for pointer in (*pointers, *results):
        libc.free(pointer)


def main(library, calls, seconds, *flags):
    library, calls = ctypes.CDLL(library), pickle.loads(Path(calls).read_bytes())
    seeds = itertools.count()
    for call in calls:  # Each has an equal share of the time, so the small ones run most often.
        end = time.monotonic() + float(seconds) / len(calls)
        while True:
            run(library, call, np.random.default_rng(next(seeds)), "--too-short" in flags)
            if time.monotonic() > end:
                break
    print(next(seeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
