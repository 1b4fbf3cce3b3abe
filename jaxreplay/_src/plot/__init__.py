"""The functions behind `jaxreplay.plot`."""
