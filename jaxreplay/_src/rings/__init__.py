"""Which steps and items exist."""
