"""Single-file agents to read and copy. Run one with `python -m jaxreplay.examples.dqn`."""
