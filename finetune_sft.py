"""Fine-tune a model on conversations. The same as `megatron-lite sft`."""

import sys

if __name__ == "__main__":
    from megatron_lite.cli import main

    sys.exit(main(["sft", *sys.argv[1:]]))
