"""Tune a model on pairs of a chosen and a rejected reply. The same as `megatron-lite dpo`."""

import sys

if __name__ == "__main__":
    from megatron_lite.cli import main

    sys.exit(main(["dpo", *sys.argv[1:]]))
