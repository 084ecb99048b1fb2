"""Train a SentencePiece tokenizer. The same as `megatron-lite train-tokenizer`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a bare checkout
    from megatron_lite.cli import main

    sys.exit(main(["train-tokenizer", *sys.argv[1:]]))
