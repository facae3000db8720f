"""`python -m hidet`."""

import sys

from hidet.cli import main

if __name__ == "__main__":
    sys.exit(main())
