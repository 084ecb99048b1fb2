"""`python -m megatron_lite`, which is also how torchrun starts an installed package."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
