"""Fine-tuning a sparse model adds no balancing loss, and moves no expert bias, unless asked."""

import pytest
import torch

from tests.checkpoint.hf.exports import save_random
from tests.checkpoint.models import NULL, PLAN
from tests.checkpoint.support import edited, iteration, tensors_in
from tests.support import DEEPSEEK, launch

TWO_STEPS = f"{PLAN} {NULL} --seq-length 16 --train-iters 2 --lr 1e-2 --log-interval 1"
BIAS = "layers.1.mlp.router.expert_bias"


def test_the_training_settings_of_a_config_are_named_and_not_adopted(models, tmp_path):
    def fine_tune(name, *flags, **settings):
        source = edited(models / "mixtral", tmp_path / name, **settings)
        return launch(TWO_STEPS, "--pretrained-checkpoint", source, *flags)

    strong = {"router_aux_loss_coef": 5.0, "router_jitter_noise": 0.5, "output_router_logits": True}
    plain = fine_tune("plain", router_aux_loss_coef=0.0, router_jitter_noise=0.0)
    unasked = fine_tune("unasked", **strong)
    asked = fine_tune("asked", "--moe-aux-loss-coeff 5", **strong)

    assert "not adopted" not in plain.output
    assert "router_aux_loss_coef = 5.0 is not adopted; --moe-aux-loss-coeff" in unasked.output
    assert "router_jitter_noise = 0.5 is not adopted; --moe-input-jitter-eps" in unasked.output
    assert "router_aux_loss_coef" not in asked.output
    assert plain.losses == unasked.losses != asked.losses
    assert "load_balancing_loss" not in unasked.events("train")[0]
    assert asked.events("train")[0]["load_balancing_loss"] > 0


@pytest.mark.slow
def test_the_expert_bias_is_kept_also_after_a_resume_unless_a_rate_is_given(tmp_path):
    save_random(DEEPSEEK, tmp_path / "base")
    before = tensors_in(iteration(tmp_path / "base", 1))[BIAS]
    assert before.abs().min() > 0
    flags = (TWO_STEPS, "--pretrained-checkpoint", tmp_path / "base", "--save-interval 1 --save")

    assert "bias stays fixed" in launch(*flags, tmp_path / "kept", "--exit-interval 1").output
    assert len(launch(*flags, tmp_path / "kept").losses) == 1
    assert torch.equal(tensors_in(iteration(tmp_path / "kept", 2))[BIAS], before)

    launch(*flags, tmp_path / "moved", "--moe-router-bias-update-rate 0.25")
    moved = tensors_in(iteration(tmp_path / "moved", 1))[BIAS]
    assert (moved - before).abs().max() == pytest.approx(0.25)
