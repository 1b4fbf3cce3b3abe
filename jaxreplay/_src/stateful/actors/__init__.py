"""Writers in other processes.

An actor's `handle` checks steps, and its `connection` puts them into a `channel` in shared memory.
In the learner, the `listener` accepts connections, the `receiver` keeps track of the channels, and
`intake` moves their steps into the buffer.
"""
