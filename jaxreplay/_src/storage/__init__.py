"""Where the values of steps are kept."""
