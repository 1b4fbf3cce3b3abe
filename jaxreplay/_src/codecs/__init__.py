"""Codecs: how a field is stored in memory."""
