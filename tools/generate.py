"""Continue prompts, or chat, with a model. The same as `megatron-lite generate`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a bare checkout
    from megatron_lite.cli import main

    sys.exit(main(["generate", *sys.argv[1:]]))
