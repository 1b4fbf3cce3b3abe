"""The native kernel for CPUs: its C source, and how it is built, loaded and called from JAX."""
