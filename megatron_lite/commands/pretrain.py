"""`megatron-lite pretrain`: pretrain a GPT, with Megatron's flags."""

from collections.abc import Sequence

from megatron_lite.commands.job import run_job


def main(argv: Sequence[str]) -> int:
    return run_job(argv, sft=False)
