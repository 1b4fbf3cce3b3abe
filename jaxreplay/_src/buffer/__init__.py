"""The front end of every buffer, and the engine that runs it on one device."""
