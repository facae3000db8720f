"""Checks hidet on a GPU, and times it beside torch. Run `python -m benchmarks.gpu --help`."""
