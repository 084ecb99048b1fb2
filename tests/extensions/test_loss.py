"""Users' own token weights and functions of the logits."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megatron_lite import Error, Loss, cli
from megatron_lite.arguments.parse import parse
from megatron_lite.config import DpoConfig, Extensions, KernelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.user_code import Extension
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.extensions import code
from tests.extensions.code import MODULE
from tests.extensions.support import CP2, PP2, SP, TP2, ZERO3
from tests.oracle import initial_weights, plain_logits
from tests.support import GPT, LLAMA, SANDWICH, TINY_JOB, launch, tiny_config, words


@pytest.mark.parametrize("loss", [code.Weighted(), code.Focal()], ids=["weights", "logits"])
@pytest.mark.parametrize("model", [GPT, replace(LLAMA, **SANDWICH)], ids=["tied", "capped"])
def test_gradients_are_those_of_the_loss_in_plain_torch(loss, model):
    config = tiny_config(replace(model, init_method_std=0.1))
    config = replace(
        config,
        kernels=KernelConfig("float64"),
        training=replace(config.training, train_iters=1),
        optimizer=replace(config.optimizer, clip_grad=float("inf")),
        extensions=Extensions(loss=Extension.of("loss=", loss)),
    )
    traced, weights = whole_tensors(config, trace_rank(config)), initial_weights(config)
    total = cross_entropy = targets = 0
    for sample in probe_samples(config, 1):
        tokens, positions, labels = map(
            torch.tensor, (sample.tokens, sample.positions, sample.labels)
        )
        segments = zip(tokens.split(sample.segments), positions.split(sample.segments), strict=True)
        logits = torch.cat([plain_logits(config.model, weights, *each) for each in segments])
        kept = labels >= 0
        losses = loss.token_losses(logits[kept], labels[kept])
        total += (loss.token_weights(tokens, labels)[kept] * losses).sum()
        cross_entropy += F.cross_entropy(logits, labels, reduction="sum").item()
        targets += kept.sum().item()
    (total / targets).backward()
    assert traced["loss", 1, "training loss"] == pytest.approx(total.item() / targets, rel=1e-12)
    assert traced["loss", 1, "cross_entropy"] == pytest.approx(cross_entropy / targets, rel=1e-12)
    for name, weight in weights.items():
        found = torch.tensor(traced["gradients", 1, name])
        torch.testing.assert_close(found, weight.grad, rtol=1e-8, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["", "--fp16 --loss-scale 256", "--mtp-num-layers 1"])
def test_a_function_that_is_the_cross_entropy_changes_nothing(run, precision, capsys):
    flags = (precision, "--train-iters 3 --eval-iters 1 --position-embedding-type rope")
    built_in, own = run(*flags), run(*flags, loss=code.cross_entropy)
    for key in ("loss", "grad_norm"):
        ours, theirs = ([record[key] for record in job.events("train")] for job in (own, built_in))
        assert ours == pytest.approx(theirs, rel=2e-3 if "16" in precision else 1e-5)
    assert run.result.scores["valid"]["cross_entropy"] == pytest.approx(
        built_in.events("eval")[0]["loss"], rel=1e-4
    )
    assert f"| cross_entropy: {own.losses[0]:.6E} |" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [f"{TP2} {SP} {CP2}", f"{PP2} --world-size 4 {ZERO3} --mtp-num-layers 1"]
)
def test_verify_proves_a_loss(layout):
    flags = (TINY_JOB, "--position-embedding-type rope", layout, f"--loss {MODULE}:Focal")
    assert cli.main(words("verify", *flags)) == 0


class Short(Loss):
    def token_weights(self, tokens, labels):
        return torch.ones(3)


class NotFinite(Loss):
    def token_weights(self, tokens, labels):
        return 1 / torch.arange(len(labels))


def mean_loss(logits, labels):
    return F.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            mean_loss,
            r"token_losses of loss=.*:mean_loss returned a Tensor of shape \[\]; .* \[32\]",
        ),
        (lambda logits, labels: logits[:, 5000], r"<lambda> failed: IndexError.*test_loss.py:"),
        (lambda logits, labels: logits.detach()[:, 0], "<lambda> failed: .* does not require grad"),
        (Short, r"token_weights of loss=.*:Short returned a Tensor of shape \[3\]; .* \[16\]"),
        (NotFinite(), "NotFinite returned a weight that is not finite"),
        (Loss(), "overrides neither token_weights nor token_losses"),
        (torch.nn.Linear(2, 2), "has parameters, which nothing would train"),
        ("my:Loss", "loss= takes the object itself"),
    ],
)
def test_a_mistake_in_a_loss_names_it(run, loss, message):
    with pytest.raises(Error, match=message):
        run(loss=loss)


@pytest.mark.slow
def test_a_loss_that_fails_on_the_last_stage_ends_all_ranks():
    job = launch(TINY_JOB, PP2, f"--loss {__name__}:mean_loss", ranks=2, check=False)
    assert job.exit_codes == [1, 1] and job.output.count(":mean_loss returned") == 1


def test_a_loss_is_given_once_and_not_to_dpo(run):
    with pytest.raises(ConfigError, match="--loss and loss= cannot go together"):
        run(f"--loss {MODULE}:Focal", loss=code.Focal())
    with pytest.raises(ConfigError, match="--loss cannot go with DPO"):
        parse([f"--loss={MODULE}:Focal"], recipe=DpoConfig, world_size=1)
    with pytest.raises(
        ConfigError, match="--loss nowhere:Loss could not be loaded: ModuleNotFound"
    ):
        run("--loss nowhere:Loss")


@pytest.mark.slow
def test_a_resume_needs_the_same_loss_but_the_weights_do_not(run, tmp_path):
    whole = run(*run.saves, loss=code.Focal())
    assert run(*run.resumes, f"--loss {MODULE}:Focal").losses == whole.losses[3:]
    for flags, loss in ((run.resumes, None), (run.saves, None), (run.resumes, code.Weighted())):
        with pytest.raises(ConfigError, match=f"was trained with the loss {MODULE}:Focal"):
            run(*flags, loss=loss)
    assert len(run(*run.resumes, "--finetune").losses) == 6
    assert (
        cli.main(
            words("convert --to megatron --load", tmp_path / "saves", "--save", tmp_path / "m")
        )
        == 0
    )
