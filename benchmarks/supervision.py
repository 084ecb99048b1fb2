"""What supervision costs a healthy job, and how long hang detection takes in a large one."""

import argparse
import json
import time
import timeit
from dataclasses import asdict

from megatron_lite.config import Config, ModelConfig, TrainingConfig
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.supervision.hang_detection import Hang, RankStatus, detect_hang
from megatron_lite.supervision.supervisor import Supervisor

STEPS = 10_000


def detection_seconds(ranks: int) -> float:
    """The time to parse every rank's heartbeat and find that the last rank is stuck."""
    heartbeats = []
    for rank in range(ranks):
        counts = {f"tp {rank // 8}": 8 if rank == ranks - 1 else 9, f"dp {rank % 8}": 3, "world": 1}
        heartbeats.append(
            json.dumps(asdict(RankStatus(rank, counts=counts, idle=500, roll_call=1)))
        )

    def detect() -> None:
        statuses = [RankStatus(**json.loads(text)) for text in heartbeats]
        assert detect_hang(statuses, 1, max_stall=470, max_silence=235) == Hang(
            "stuck", (ranks - 1,)
        )

    return min(timeit.repeat(detect, number=1, repeat=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a trial size")
    ranks = 64 if parser.parse_args().tiny else 16384
    config = Config(ModelConfig(1, 8, 1, 1, 8, 8, 8), TrainingConfig(8, 1, 1))

    def empty_run() -> None:
        with Supervisor(config, StoreBarrier(), time.perf_counter):
            pass

    with Supervisor(config, StoreBarrier(), time.perf_counter) as supervisor:

        def step() -> None:
            supervisor.set_phase("training", 1)
            supervisor.stop_reason(supervisor.stop_requests(), 1)

        per_step = min(timeit.repeat(step, number=STEPS, repeat=5)) / STEPS
    per_run = min(timeit.repeat(empty_run, number=1, repeat=5))

    print("| Supervision | Time |\n|---|---|")
    print(f"| Each step, in the training thread | {per_step * 1e6:.1f} µs |")
    print(f"| Start and end of a run in one process | {per_run * 1e3:.1f} ms |")
    print(f"| Finding the stuck rank among {ranks:,} | {detection_seconds(ranks) * 1e3:.0f} ms |")


if __name__ == "__main__":
    main()
