"""Helpers for code that runs on the host: durable file writes, and deferring Ctrl-C."""
