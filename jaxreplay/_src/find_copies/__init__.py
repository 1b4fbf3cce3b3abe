"""Finds the arrays that a training step would copy."""
