"""`megatron-lite pretrain`: pretrain a GPT, with Megatron's flags."""

from collections.abc import Sequence

from megatron_lite.commands.job import run_job
from megatron_lite.config import PretrainConfig


def main(argv: Sequence[str]) -> int:
    return run_job(argv, PretrainConfig)
