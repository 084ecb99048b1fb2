"""`megatron-lite generate`: continue prompts, or chat, with a model in any layout."""

from collections.abc import Sequence

from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.generation import parse_generate
from megatron_lite.commands.job import exit_code_of, prepared_process
from megatron_lite.supervision.processes import startup_deadline
from megatron_lite.supervision.signals import SignalHandler


def main(argv: Sequence[str]) -> int:
    launch = read_launch()
    try:
        with startup_deadline(launch.rank) as limit:
            invocation = parse_generate(argv, launch.world_size, limit)
        with prepared_process(invocation.config, launch, SignalHandler()):
            from megatron_lite.recipes.generate import run_generation

            return 0 if run_generation(invocation) else 130
    except Exception as error:
        return exit_code_of(error, launch)
