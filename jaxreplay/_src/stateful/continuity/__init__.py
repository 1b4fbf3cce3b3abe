"""Checks that each step follows on from its env's step before, as `check_steps` asks."""
