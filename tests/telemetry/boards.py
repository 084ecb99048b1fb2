"""Reads a TensorBoard folder with TensorBoard's own reader."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def curves(folder):
    """Each tag's (step, value) pairs."""
    reader = EventAccumulator(str(folder)).Reload()
    return {t: [(e.step, e.value) for e in reader.Scalars(t)] for t in reader.Tags()["scalars"]}
