"""Helpers that every other layer uses."""
