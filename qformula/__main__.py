"""``python -m qformula``."""

import sys

from qformula.cli import main

if __name__ == "__main__":
    sys.exit(main())
