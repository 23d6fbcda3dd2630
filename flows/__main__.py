"""`python -m flows` is the `orbit` command."""

import sys

from flows.cli import run

if __name__ == "__main__":
    sys.exit(run())
