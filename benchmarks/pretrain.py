"""Training speed and memory against transformers, and against the machine's matmul ceiling."""

import argparse
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import SMALL_GPT2, SMALL_LLAMA, SMOLLM2, TINY, Shape
from benchmarks.harness import Contender, Turn, interleave

SHAPES = {"llama": SMALL_LLAMA, "gpt2": SMALL_GPT2, "smollm2": SMOLLM2, "tiny": TINY}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=["llama", "gpt2", "smollm2"], help=str([*SHAPES])
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the slowly compiled peer"
    )
    args = parser.parse_args()
    for name in args.shapes:
        measure(SHAPES[name], args.rounds, compiled=not args.no_compile)


def measure(shape: Shape, rounds: int, compiled: bool) -> None:
    fair = [contenders.transformers("transformers, eager", shape, tuned=True)]
    if compiled:
        fair += [
            contenders.transformers("transformers, compiled", shape, compiled=True, tuned=True)
        ]
    peers = [*fair, contenders.transformers("transformers, eager, default settings", shape)]
    trainers = [contenders.ours("megatron_lite", shape.flags, shape.tokens), *peers]
    evaluation = Contender("evaluation", partial(_evaluate, shape), tuned_allocator=True)
    results = interleave([evaluation, contenders.matmul_ceiling("ceiling"), *trainers], rounds)

    ours, ceiling = results["megatron_lite"], results["ceiling"]
    print(
        f"{shape.name}: {min(ours.over(results[peer.name]) for peer in fair):.2f}x the faster peer "
        "that has our settings\n"
        f"matmul ceiling {ceiling.rate / 1e9:.0f} GFLOP/s; our evaluation runs at "
        f"{results['evaluation'].over(ours):.2f}x our training tokens/s\n"
    )
    contenders.print_comparison(shape, [trainer.name for trainer in trainers], results)


def _evaluate(shape: Shape, turn: Turn) -> None:
    import time

    from megatron_lite import training
    from megatron_lite.arguments.parse import parse
    from megatron_lite.recipes.pretrain import build_workload
    from megatron_lite.run import start_run

    batches = 3  # so that a turn is about as long as a training step
    words = [*shape.flags.split(), "--eval-iters", str(batches)]
    config = parse(words, world_size=1).config
    with start_run(config, build_workload, (), time.perf_counter, ()) as run:
        while True:
            turn(training.evaluate(run, run.start, "valid")[-1].loss_tokens)


if __name__ == "__main__":
    main()
