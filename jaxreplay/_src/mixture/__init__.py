"""Several buffers that are sampled as one."""
