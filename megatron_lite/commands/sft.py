"""`megatron-lite sft`: fine-tune a model on conversations."""

from collections.abc import Sequence

from megatron_lite.commands.job import run_job
from megatron_lite.config import SftConfig


def main(argv: Sequence[str]) -> int:
    return run_job(argv, SftConfig)
