"""A recipe's own objective, through the whole loop, against the loss written out in plain torch."""

import json
from dataclasses import replace

import pytest
import torch

from megatron_lite import training
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import KernelConfig, LoggingConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.objective import Objective
from megatron_lite.verify.probe import probe_recipe, probe_samples
from tests.oracle import initial_weights, plain_token_losses
from tests.support import LLAMA, tiny_config


class WeightedPerSample(Objective):
    metric_names = ("even_label_loss",)

    def normalizer(self, counts):
        return counts.samples

    def token_weights(self, batch):
        return batch.labels % 3 - 0.5

    def metric_sums(self, losses_N, labels_N):
        return {"even_label_loss": losses_N[labels_N % 2 == 0].sum()}


def train(config):
    training.pretrain(
        config, lambda *args: replace(probe_recipe(*args), objective=WeightedPerSample())
    )


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "cp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_token_weights_a_normaliser_and_a_metric(layout, tmp_path):
    config, metrics = tiny_config(replace(LLAMA, init_method_std=0.1), **layout), tmp_path / "m"
    config = replace(
        config,
        training=replace(config.training, train_iters=1),  # at a learning rate of 0
        kernels=KernelConfig("float64", "local"),
        logging=LoggingConfig(metrics_file=str(metrics)),
    )
    run_on_ranks(config.layout.world_size, train, config)
    records = {r["event"]: r for r in map(json.loads, metrics.read_text().splitlines())}

    weights = initial_weights(config)

    def plain(iteration):
        losses, labels = plain_token_losses(config.model, weights, probe_samples(config, iteration))
        is_even = (labels % 2 == 0) & (labels != NO_TARGET)
        return (losses * (labels % 3 - 0.5)).sum() / 8, losses[is_even].sum() / 8

    loss, metric = plain(1)
    grads = torch.autograd.grad(loss, list(weights.values()))
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    logged = [records["train"][key] for key in ("loss", "even_label_loss", "grad_norm")]
    assert logged == pytest.approx([loss.item(), metric.item(), norm.item()], rel=1e-11)
    assert records["eval"]["loss"] == pytest.approx(plain(0)[0].item(), rel=1e-11)
