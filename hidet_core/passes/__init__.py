"""The pass context and manager, and the engines for rewriting, resolving and fusion."""
