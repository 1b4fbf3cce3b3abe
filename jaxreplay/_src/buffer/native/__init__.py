"""The twins of the operations that the kernel has. They tell it where a state's arrays are.

Each takes a `Call` and then its operation's arguments, in which arrays may still be packed.
"""
