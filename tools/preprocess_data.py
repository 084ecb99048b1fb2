"""Tokenize text into .bin and .idx files. The same as `megatron-lite preprocess`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a bare checkout
    from megatron_lite.cli import main

    sys.exit(main(["preprocess", *sys.argv[1:]]))
