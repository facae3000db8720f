"""The cache on disk: compiled code and whole builds, keyed by content."""
