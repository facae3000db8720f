"""C from lowered kernels. Identifiers are numbered: no text from a model reaches the source."""
