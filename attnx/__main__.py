"""`python -m attnx`, the same as the `attnx` command."""

import sys

from attnx._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
