"""Made-up runs, written out in each of the forms that the tools read."""

import json
import math

from megatron_lite import cli
from tests.support import golden, words

LOGS = golden("logs")


def loss_at(iteration):
    return 2 + 8 * math.exp(-iteration / 10)


def train_records(iterations=20, interval=1, tflops=lambda i: 100.0, loss=loss_at, first=0):
    return [
        {
            "event": "train",
            "iteration": end,
            "loss": sum(map(loss, range(end - interval + 1, end + 1))) / interval,
            "grad_norm": 1.0,
            "consumed_samples": 32 * end,
            "steps": interval,
            "seconds": interval * 25 / tflops(end) if tflops(end) else 0.0,
            "tokens_per_s": tflops(end) and 1000 * tflops(end),
            "tflops_per_gpu": tflops(end),
            "mfu": None,
        }
        for end in range(first + interval, iterations + 1, interval)
    ]


def metrics_text(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def log_text(records, stamp="2026-01-02 03:04:05"):
    return "".join(
        f" [{stamp}] iteration {r['iteration']:8d}/{100:8d} | consumed samples: 32 |"
        f" elapsed time per iteration (ms): {1000 * r['seconds'] / r['steps']:.1f} |"
        f" throughput per GPU (TFLOP/s/GPU): {r['tflops_per_gpu']:.1f} | global batch size: 32 |"
        f" lm loss: {r['loss']:.6E} | loss scale: 1.0 | number of skipped iterations:   0 |\n"
        for r in records
    )


def write_metrics(path, records):
    path.write_text(metrics_text(records))
    return path


def write_log(path, records):
    path.write_text(log_text(records))
    return path


def write_tensorboard(path, records, rates=True):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(path))
    for record in records:
        event = Event(step=record["iteration"])
        event.summary.value.add(tag="lm loss", simple_value=record["loss"])
        if rates:
            event.summary.value.add(tag="throughput", simple_value=record["tflops_per_gpu"])
            event.summary.value.add(tag="iteration-time", simple_value=record["seconds"])
        writer.add_event(event)
    writer.close()
    return path


def write_megatron_golden(path, records):
    """As Megatron keeps them: step 1 and every fifth, with times and no throughput."""
    kept = [r for r in records if r["iteration"] == 1 or r["iteration"] % 5 == 0]
    scalars = {
        name: {
            "start_step": 1,
            "end_step": kept[-1]["iteration"],
            "step_interval": 5,
            "values": {r["iteration"]: round(r[key], 5) for r in kept},
        }
        for name, key in (("lm loss", "loss"), ("iteration-time", "seconds"))
    }
    path.write_text(json.dumps(scalars))
    return path


def compare(*flags):
    return cli.main(words("compare", *flags))
