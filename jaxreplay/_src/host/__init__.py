"""What the host layers share: safe file writes, and holding back Ctrl-C."""
