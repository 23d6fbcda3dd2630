"""`python -m flows` is the `orbit` command."""

import sys

from flows.cli import main

if __name__ == "__main__":
    sys.exit(main())
