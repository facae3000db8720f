"""A PTX interpreter: Python reads and assembles a kernel, and C runs it a warp at a time."""
