"""Archives, which record on disk every step that is added to a buffer."""
