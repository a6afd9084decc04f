"""`torchrun -m taskdata.train`."""

import sys

from taskdata.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
