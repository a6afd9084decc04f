"""`python -m taskdata`."""

import sys

from taskdata.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
