"""Pretrain a GPT. The same as `megatron-lite pretrain`."""

import sys

if __name__ == "__main__":
    from megatron_lite.cli import main

    sys.exit(main(["pretrain", *sys.argv[1:]]))
