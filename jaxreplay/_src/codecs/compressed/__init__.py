"""Lossless compression of frames inside `jit`.

`tiling` cuts a frame into tiles, `store` keeps each distinct tile once, `budget` divides the
memory, and `stream` puts a stream of frames on top of them. `codec` is what users see.
"""
