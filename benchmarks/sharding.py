"""Memory of ZeRO-1, 2 and 3 on four ranks, and speed against torch's `fully_shard` on two."""

import argparse
from dataclasses import replace
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import SMOLLM2, TINY, Shape
from benchmarks.harness import Contender, Turn, interleave, print_table

STAGES = {
    "ZeRO-1": "--use-distributed-optimizer",
    "ZeRO-2": "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads",
    "ZeRO-3": "--use-megatron-fsdp",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("memory", "ZeRO-2", "ZeRO-3"), help="one table")
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    args = parser.parse_args()
    shape = TINY if args.tiny else SMOLLM2
    if args.only in (None, "memory"):
        measure_memory(replace(shape, batch=1))
    for stage in ("ZeRO-3", "ZeRO-2"):
        if args.only in (None, stage):
            measure_speed(stage, replace(shape, batch=2), args.rounds)


def measure_memory(shape: Shape) -> None:
    """The peak of the fullest rank, from start-up to the end of the second step."""
    peaks = {}
    for name in STAGES:  # one job at a time, since together they may not fit
        results = interleave([_ours(name, shape, ranks=4)], rounds=1, warmup=1)
        peaks[name] = results[name].peak_bytes
    rows = [(name, f"{n / 2**20:.0f}", f"{n / peaks['ZeRO-1']:.2f}") for name, n in peaks.items()]
    print_table((f"{shape.name}, four ranks", "Peak MiB", "Of ZeRO-1's"), rows)


def measure_speed(stage: str, shape: Shape, rounds: int) -> None:
    """One of our stages against the setting of `fully_shard` that shards the same."""
    train = partial(_train_fully_sharded, shape, None if stage == "ZeRO-3" else False)
    peer = Contender("fully_shard", train, 2, 1, tuned_allocator=True, onednn=True)
    results, rows = interleave([_ours(stage, shape, ranks=2), peer], rounds, warmup=1), []
    for name, result in results.items():
        speed, memory = results[stage].over(result), results[stage].peak_bytes / result.peak_bytes
        measured = (f"{result.rate:.0f}", f"{result.peak_bytes / 2**20:.0f}")
        rows.append((name, *measured, f"{speed:.2f}x", f"{memory:.2f}x"))
    header = (f"{shape.name}, two ranks", "Tokens/s", "Peak MiB", "Our speed", "Our memory")
    print_table(header, rows)


def _ours(stage: str, shape: Shape, ranks: int) -> Contender:
    return contenders.ours(stage, f"{shape.flags} {STAGES[stage]}", ranks * shape.tokens, ranks, 1)


def _train_fully_sharded(shape: Shape, reshard: bool | None, turn: Turn) -> None:
    """The plain transformers loop, with each layer and the root sharded as torch's guide has it."""
    import os

    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not dist.is_initialized():
        dist.init_process_group()
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    with torch.device("meta"):
        model = shape.transformers_model().train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    model.to_empty(device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().normal_(mean=parameter.ndim == 1, std=0.02)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    while True:
        tokens = torch.randint(shape.vocabulary, (shape.batch, shape.seq_length), device=device)
        contenders.plain_update(model, optimizer, model(input_ids=tokens, labels=tokens).loss)
        turn(mesh.size() * shape.tokens)


if __name__ == "__main__":
    main()
