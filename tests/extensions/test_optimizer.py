"""Users' own torch.optim optimizers."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from megatron_lite import Error, cli
from megatron_lite.config import Extensions, KernelConfig, ScheduleConfig
from megatron_lite.errors import ConfigError
from megatron_lite.optim.user.trials import check_sharding
from megatron_lite.user_code import Extension
from megatron_lite.verify.traces import trace_rank, whole_tensors
from megatron_lite.verify.user_code import with_extensions
from tests.extensions import code
from tests.extensions.code import MODULE
from tests.extensions.support import CP2, PP2, SP, TP2, ZERO1, ZERO3
from tests.support import SPARSE, TINY_JOB, launch, tiny_config, words

SCHEDULE = """
    --lr 1e-2 --lr-warmup-iters 2 --decoupled-lr 3e-2 --clip-grad 0.5
    --weight-decay-incr-style linear --start-weight-decay 0.2 --end-weight-decay 0.9
"""


@pytest.mark.parametrize(
    "more", ["", pytest.param("--bf16 --grad-reduce-in-bf16", marks=pytest.mark.slow)]
)
def test_torchs_adamw_follows_the_built_in_one_through_schedule_and_clipping(run, more):
    expected = run(SCHEDULE, more).losses
    found = run(SCHEDULE, more, "--optimizer torch.optim:AdamW").losses
    assert found == pytest.approx(expected, rel=1e-3 if more else 1e-6)


def test_a_group_keeps_its_ratio_to_the_schedule(run):
    def halved(groups):
        return torch.optim.AdamW([group | {"lr": group["lr"] / 2} for group in groups])

    expected = run("--train-iters 3 --lr 5e-3").losses
    assert run("--train-iters 3 --lr 1e-2", optimizer=halved).losses == pytest.approx(expected)


def muon_and_adamw(groups):
    named = [pair for g in groups for pair in zip(g["param_names"], g["params"], strict=True)]
    is_hidden = {p: p.ndim == 2 and name.startswith("layers.") for name, p in named}
    kinds = ((torch.optim.Muon, True), (torch.optim.AdamW, False))
    return [make([p for _, p in named if is_hidden[p] == kind], lr=1e-2) for make, kind in kinds]


class Lookahead(torch.optim.Optimizer):
    """Wraps AdamW, copies the weights when it is built, and counts its steps in two more ways."""

    def __init__(self, groups):
        self.inner, self.steps = torch.optim.AdamW(groups), 0
        super().__init__(self.inner.param_groups, self.inner.defaults)
        for p in (p for group in self.param_groups for p in group["params"]):
            self.state[p]["slow"] = p.detach().clone()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        count = self.state.setdefault("k", torch.zeros(1)).add_(1)
        for p in (p for group in self.param_groups for p in group["params"]):
            if self.steps % 2 == 0:
                p.copy_(self.state[p]["slow"].lerp_(p, 1 / count.item()))


def test_a_constructor_sees_the_initial_weights(run):
    seen = []

    def build(groups):
        seen.append([p.detach().clone() for group in groups for p in group["params"]])
        seen.append([p for group in groups for p in group["params"]])
        return torch.optim.SGD([group | {"lr": 0.0} for group in groups])

    run("--train-iters 1", optimizer=build)
    assert all(map(torch.equal, *seen)) and any(p.any() for p in seen[0])


@pytest.mark.slow
def test_state_that_no_checkpoint_holds_draws_a_warning(run, capsys):
    class Hides(torch.optim.SGD):
        def step(self):
            sums = vars(self).setdefault("sums", {})
            for p in (p for group in self.param_groups for p in group["params"]):
                p.grad = sums[p] = sums.get(p, 0) + p.grad
            super().step()

    run("--train-iters 1", *run.saves, optimizer=Hides)
    assert "Hides keeps state that a checkpoint does not hold" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [code.Lion, torch.optim.Adafactor, torch.optim.NAdam, muon_and_adamw, Lookahead]
)
@pytest.mark.parametrize("saving", ["", "--async-save"])
def test_any_state_resumes_exactly(run, optimizer, saving, capsys):
    whole = run("--lr 1e-2", saving, *run.saves, optimizer=optimizer)
    assert run("--lr 1e-2", *run.resumes, optimizer=optimizer).losses == whole.losses[3:]
    assert "no resume is exact" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "saved", "resumed"),
    [
        (f"{MODULE}:Lion", f"{TP2} {ZERO1}", f"{PP2} {ZERO3}"),
        (f"{MODULE}:Lion", f"{ZERO1} --num-distributed-optimizer-instances 2", f"{TP2} {PP2}"),
        ("torch.optim:Adafactor", PP2, CP2),
        (f"{__name__}:Lookahead", f"{TP2} {ZERO1}", PP2),
    ],
)
def test_state_is_resharded(name, saved, resumed, tmp_path):
    flags = (TINY_JOB, f"--lr 1e-2 --optimizer {name}")
    alone = launch(*flags).losses
    first = launch(*flags, saved, "--exit-interval 3 --save-interval 3 --save", tmp_path, ranks=4)
    second = launch(*flags, resumed, "--load", tmp_path, ranks=4)
    assert first.losses + second.losses == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
def test_verify_proves_an_optimizer_on_experts():
    sparse = "--num-experts 4 --expert-model-parallel-size 2 --disable-bias-linear --world-size 4"
    flags = (TINY_JOB, TP2, SP, ZERO1, sparse, "--optimizer torch.optim:Adamax")
    assert cli.main(words("verify", *flags)) == 0


class ClearsGradients(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad(set_to_none=False)


@pytest.mark.slow
def test_verify_sees_the_gradients_before_an_optimizer_overwrites_them():
    config = replace(tiny_config(), kernels=KernelConfig("float64"))
    config = replace(config, training=replace(config.training, train_iters=1))
    named = Extensions(optimizer=Extension.of("optimizer=", ClearsGradients))
    config = with_extensions(config, config, named)
    assert whole_tensors(config, trace_rank(config))["gradients", 1, "final_norm.weight"].all()


class NormalizesLargeMatrices(torch.optim.SGD):
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.grad /= p.grad.norm() if p.ndim == 2 and min(p.shape) >= 16 else 1
        super().step()


@pytest.mark.parametrize(
    ("optimizer", "layout", "refusal"),
    [
        (torch.optim.RMSprop, {"tp": 2, "pp": 2, "use_distributed_optimizer": True}, None),
        (code.Lion, {"tp": 2, "ep": 2}, None),
        (torch.optim.Adafactor, {"pp": 2, "dp": 2, "ep": 2}, None),
        (torch.optim.Adafactor, {"tp": 2}, "the whole tensor, .* --tensor-model-parallel-size"),
        (muon_and_adamw, {"use_distributed_optimizer": True}, "layers.* --use-distributed-opt"),
        (NormalizesLargeMatrices, {"tp": 2}, "the whole tensor"),
        (code.normalized, {"dp": 2, "cp": 2}, None),
        (code.normalized, {"pp": 2}, "other tensors, .* under --pipeline-model-parallel-size"),
        (code.normalized, {"ep": 2}, "other tensors, .* under --expert-model-parallel-size"),
    ],
)
@pytest.mark.parametrize("lr", [1e-2, 1e-7])
def test_a_layout_that_would_change_the_updates_is_refused(optimizer, layout, refusal, lr):
    extensions = Extensions(optimizer=Extension.of("optimizer=", optimizer))
    config = tiny_config(SPARSE, **layout)
    config = replace(config, extensions=extensions, schedule=ScheduleConfig(lr=lr))
    if refusal is None:
        assert check_sharding(config, torch.device("cpu")) is None
        return
    with pytest.raises(ConfigError, match=f"optimizer=.* cannot be sharded: .*{refusal}"):
        check_sharding(config, torch.device("cpu"))


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["generator"] = torch.Generator()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (torch.optim.SGD([torch.zeros(1)]), "is built already; give its class"),
        (lambda groups: None, "returned None; given a list of parameter groups"),
        (lambda groups: torch.optim.SGD(groups[:1]), r"holds \S+ 0 times"),
        (partial(torch.optim.SGD, beta=1), "optimizer=torch.optim.sgd:SGD failed: TypeError"),
        (torch.optim.SparseAdam, "a step of .*SparseAdam failed: .* dense gradients"),
        (KeepsAnObject, "saving .*KeepsAnObject failed: .* holds a Generator"),
    ],
)
def test_a_mistake_in_an_optimizer_names_it(run, optimizer, message):
    with pytest.raises(Error, match=message):
        run(*run.saves, optimizer=optimizer)


def test_settings_that_do_not_count_are_named(run, capsys):
    run("--train-iters 1 --adam-beta1 0.5", optimizer=partial(torch.optim.Rprop, lr=0.5))
    out = capsys.readouterr().out
    assert "the lr=0.5 of optimizer=torch.optim.rprop:Rprop has no effect: --lr sets" in out
    assert "has no weight_decay, so --weight-decay has no effect" in out
    assert "--adam-beta1 has no effect" in out


@pytest.mark.slow
def test_a_resume_needs_the_same_optimizer(run):
    whole = run(*run.saves, optimizer=torch.optim.RMSprop)
    assert run(*run.resumes, "--optimizer torch.optim:RMSprop").losses == whole.losses[3:]
    for flags in (run.resumes, run.saves, (*run.resumes, "--optimizer torch.optim:Adam")):
        with pytest.raises(
            ConfigError, match=r"the state of --optimizer torch.optim.rmsprop:RMSprop"
        ):
            run(*flags)
    assert len(run(*run.resumes, "--no-load-optim").losses) == 3
