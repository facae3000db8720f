"""Sparse convolution against spconv: `python -m benchmarks.sparse [PLY]`."""
