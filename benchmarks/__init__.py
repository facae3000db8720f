"""Times hidet beside other engines. Run `python -m benchmarks --help` from the root of the checkout."""
