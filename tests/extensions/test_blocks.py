"""Users' own attention and MLP blocks."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megatron_lite import Block, ColumnParallelLinear, Error, RowParallelLinear, TrainingHooks, cli
from megatron_lite.arguments.parse import parse
from megatron_lite.config import Extensions, KernelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.model.blocks.describe import with_blocks
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import spec_of
from megatron_lite.state import TokenCounts
from megatron_lite.user_code import Extension
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.collectives import communication_of, find_deadlock
from tests.extensions import code
from tests.extensions.code import LLAMA, MODULE
from tests.extensions.support import CP2, PP2, SP, TP2, WITHOUT_DATA, ZERO3
from tests.oracle import build
from tests.support import TINY_JOB, launch, tiny_config, words


def with_spec(config, spec):
    return with_blocks(replace(config, extensions=Extensions(Extension.of("spec=", spec))))


def mlp(make):
    return lambda config, layer: {"mlp": make(config)}


def test_copies_of_the_built_in_blocks_have_their_losses_and_flops(run):
    flags = (LLAMA, "--train-iters 3 --reset-attention-mask")
    built_in, own = run(*flags), run(*flags, spec=code.copies)
    assert own.losses == pytest.approx(built_in.losses, rel=1e-6)
    assert [r["flops"] for r in own.events("train")] == [
        r["flops"] for r in built_in.events("train")
    ]


def test_declared_flops_count_thrice_and_twice_when_frozen():
    def spec(config, layer):
        block = nn.Linear(32, 32)
        block.flops_per_token, block.flops_per_pair = 1000 * declared, 10 * declared
        return {"attention": block} if layer == 1 else None

    def flops(*freeze):
        config = tiny_config()
        config = replace(config, training=replace(config.training, freeze=freeze))
        return model_flops(spec_of(with_spec(config, spec)), TokenCounts.of([16]))

    declared = 0
    without = flops(), flops("layers.1.attention.*")
    declared = 1
    assert flops() - without[0] == 3 * (16 * 1000 + 16 * 16 // 2 * 10)
    assert flops("layers.1.attention.*") - without[1] == 2 * 16 * 1000 + 3 * 16 * 16 // 2 * 10


def test_an_auxiliary_loss_has_the_gradient_of_its_mean_over_all_tokens():
    """Against autograd over one unpacked sequence at a time, with the terms added by hand."""
    config = replace(tiny_config(), kernels=KernelConfig("float64"))
    config = replace(config, training=replace(config.training, train_iters=1))
    config = replace(config, optimizer=replace(config.optimizer, clip_grad=float("inf")))
    config = with_spec(config, lambda sizes, layer: {"mlp": code.Pooling(sizes)})
    traced = whole_tensors(config, trace_rank(config))

    model, sizes = build(config, ParallelContext())[0], []
    for layer in model.layers:
        layer.mlp.block.register_forward_hook(lambda _, x, out: sizes.append(out.abs().mean(dim=1)))
    samples, loss = probe_samples(config, 1), 0
    for sample in samples:
        ids, positions = torch.tensor(sample.tokens), torch.tensor(sample.positions)
        logits, labels = model(ids, positions, sample.segments), torch.tensor(sample.labels)
        loss = loss + nn.functional.cross_entropy(logits, labels, reduction="sum")
    loss = loss / sum((sample.labels >= 0).sum() for sample in samples)
    size = torch.cat(sizes).mean()  # over the tokens and both layers
    weight = model.layers[0].mlp.block.linear.weight
    (expected,) = torch.autograd.grad(loss + 0.5 * 2 * size, weight)
    found = traced["gradients", 1, "layers.0.mlp.linear.weight"]
    torch.testing.assert_close(torch.tensor(found), expected, rtol=1e-9, atol=1e-14)
    assert traced["loss", 1, "size"] == pytest.approx(size.item(), rel=1e-12)
    assert traced["loss", 1, "training loss"] == pytest.approx(loss.item(), rel=1e-12)


class Weights(TrainingHooks):
    def on_attach(self, run):
        self.weights = {name: run.get_weight(name) for name in run.weight_names}


def test_a_constructor_gives_the_initial_values_under_the_runs_seed(run):
    def spec(config, layer):
        block = nn.Linear(32, 32)
        nn.init.constant_(block.bias, 0.25)
        return {"mlp": block}

    hooks = [Weights() for _ in range(3)]
    for hook, seed in zip(hooks, (1, 1, 2), strict=True):
        run("--train-iters 1 --seed", seed, spec=spec, hooks=[hook])
    first, again, other = (hook.weights["layers.0.mlp.weight"] for hook in hooks)
    assert first.equal(again) and not first.equal(other)
    assert not first.equal(hooks[0].weights["layers.1.mlp.weight"])
    assert 0.15 < first.abs().max() <= 32**-0.5  # torch's own rule
    assert (hooks[0].weights["layers.1.mlp.bias"] == 0.25).all()


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--bf16", "--fp16 --loss-scale 64", "--optimizer muon"])
def test_dropout_is_the_same_when_recomputed_and_after_a_resume(run, more):
    whole = run(more, *run.saves, spec=code.varied)
    again = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    resumed = run(more, again, *run.resumes, spec=code.varied)
    for key in ("loss", "energy", "size"):
        later = [record[key] for record in whole.events("train")[3:]]
        assert [record[key] for record in resumed.events("train")] == pytest.approx(
            later, rel=1e-3 if "16" in more else 1e-6
        )


def verify(*flags):
    return cli.main(words("verify", TINY_JOB, *flags))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        TP2,
        f"{TP2} {SP} {CP2} --recompute-granularity full --recompute-method uniform "
        "--recompute-num-layers 1",
        f"{TP2} {CP2} {ZERO3}",
        f"{PP2} --world-size 4 {ZERO3} --pipeline-schedule zero-bubble --mtp-num-layers 1",
        f"{TP2} {SP} --num-layers 4 --num-experts 4 --expert-model-parallel-size 2 --world-size 4 "
        "--moe-aux-loss-coeff 0.01",
        "--world-size 2 --optimizer muon --use-distributed-optimizer --overlap-grad-reduce "
        "--freeze embedding.* layers.0.attention*",
        f"{TP2} {SP} --dpo-beta 0.1 --parallel-residual",
        f"{TP2} --lora-rank 2 --num-layers 4",
    ],
    ids=["tp", "sp-cp", "tp-cp-zero3", "pp-zero3-mtp", "moe", "muon-frozen", "dpo", "lora"],
)
def test_verify_proves_every_kind_of_block(layout, capsys):
    base = TINY_JOB.partition("--data-path")[0].replace("--split 70,25,5", "")
    assert cli.main(words("verify", base, LLAMA, layout, f"--spec {MODULE}:varied")) == 0
    assert f"with your {MODULE}:Mixed, {MODULE}:Pooling\n" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("unreduced_norm", f"the output of the block {MODULE}:UnreducedNorm at layers.1.mlp ("),
        ("unreduced_gradient", "layers.1.mlp.up.weight (gradients"),
    ],
)
def test_verify_names_the_tensor_of_a_missing_reduction(spec, named, capsys):
    assert verify(LLAMA, "--num-layers 12", TP2, f"--spec {MODULE} {spec}") == 1
    assert f"MISMATCH: the first tensor that differs is {named}" in capsys.readouterr().out


@pytest.mark.slow
def test_blocks_keep_the_order_of_collectives_that_nccl_needs():
    flags = (TINY_JOB, LLAMA, TP2, SP, CP2, f"--train-iters 2 --spec {MODULE}:varied")
    assert not find_deadlock(communication_of(*flags, ranks=4))


FAULTS = {
    "raises": "failed: RuntimeError: mat1 and mat2 shapes cannot be multiplied",
    "shape": "returned a Tensor of shape [32, 5]; it must return a tensor of its input's shape",
    "tuple": "returned a tuple; it must return a tensor",
    "backward": "failed: RuntimeError: one of the variables needed for gradient computation",
    "input": "changed its input in forward",
    "state": "changed calls in forward",
    "exits": "failed: SystemExit",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_block_names_it(run, fault, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(Error) as caught:
        run(spec=code.faulty)
    assert f"the block {MODULE}:Faulty at layers.1.mlp {FAULTS[fault]}" in str(caught.value)
    assert (f"({code.__file__}:" in str(caught.value)) == (fault in ("raises", "exits"))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "layout"), [("raises", TP2), ("shape", PP2), ("backward", "")])
def test_a_fault_on_one_rank_ends_all_with_one_message(fault, layout, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    job = launch(TINY_JOB, layout, f"--spec {MODULE}:faulty", ranks=2, check=False)
    assert job.exit_codes == [1, 1] and "Traceback" not in job.output
    assert job.output.count(f"the block {MODULE}:Faulty at layers.1.mlp") == 1


class Scalar(Block):
    auxiliary_losses = {"penalty": 1.0}  # noqa: RUF012

    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        self.add_loss(self.name, x.mean())
        return x


SHARED = nn.Linear(32, 32)


def holding(**attributes):
    block = nn.Identity()
    for name, value in attributes.items():
        setattr(block, name, value)
    return block


def drawn_by(draw):
    return mlp(lambda config: holding(weight=nn.Parameter(torch.tensor(draw()))))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda config, layer: nn.Identity(), "returned a Identity for layer 0; return a dict"),
        (lambda config, layer: {"ffn": nn.Identity()}, "returned {'ffn': a Identity} for layer 0"),
        (lambda config, layer: {"mlp": nn.Identity}, "instance of nn.Module"),
        (lambda config, layer: None, "returned no block for any layer"),
        (lambda config: None, "for layer 0, spec=.* failed: TypeError"),
        (mlp(lambda config: config.hiden_size), "AttributeError.*hiden_size.*test_blocks.py:"),
        (mlp(lambda config: SHARED), "shares .* between layers.0.mlp and layers.1.mlp"),
        (mlp(lambda config: nn.LazyLinear(32)), "weight is lazy"),
        (mlp(lambda config: ColumnParallelLinear(32, 32.0)), "needs sizes of 1 or more, not 32.0"),
        (mlp(lambda config: Scalar("penalty")), r"one value for each token, of shape \[32\]"),
        (mlp(lambda config: holding(experts=[nn.Linear(2, 2)])), "experts is a plain list"),
        (mlp(lambda config: ColumnParallelLinear(32, 32).weight), "values with init_std"),
        (drawn_by(lambda: np.random.default_rng().random()), "weight other initial values"),
        (mlp(lambda config: Scalar("other")), "declare the loss first"),
    ],
)
def test_a_mistake_in_a_spec_is_explained(run, spec, message):
    with pytest.raises(Error, match=message):
        run(spec=spec)


def test_a_constructor_may_draw_from_numpy_and_python(run):
    hooks, before = [Weights(), Weights()], random.getstate()
    spec = drawn_by(lambda: [random.random(), np.random.rand()])
    for hook in hooks:
        run("--train-iters 1", spec=spec, hooks=[hook])
    assert torch.equal(*(hook.weights["layers.0.mlp.weight"] for hook in hooks))
    assert random.getstate() == before


def test_the_parts_of_a_block_declare_losses_and_flops():
    def nested(config):
        part = code.Pooling(config)
        part.flops_per_token = np.int64(7)
        return nn.Sequential(part, ColumnParallelLinear(32, 8), RowParallelLinear(8, 32))

    block = with_spec(tiny_config(), mlp(nested)).model.blocks[0]
    assert (block.loss_names, block.loss_coefficients) == (("size", "energy"), (0.5, 0.1))
    assert (block.flops_per_token, block.flops_per_pair) == (7 + 2 * 2 * 32 * 8, None)


class Applies(Block):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("slot", "function", "warning"),
    [
        ("attention", lambda x: x.cumsum(1), None),
        ("mlp", lambda x: x * torch.rand_like(x), None),
        ("attention", lambda x: x + x.mean(1, keepdim=True), "is not causal"),
        ("attention", lambda x: x.cumsum(0), "mixes the sequences of a batch"),
        ("mlp", lambda x: x + x.roll(1, 0), "mixes tokens"),
    ],
)
def test_a_block_that_reads_other_tokens_draws_a_warning(run, slot, function, warning, capsys):
    run("--train-iters 1", spec=lambda config, layer: {slot: Applies(function)})
    err = capsys.readouterr().err
    assert err.count("WARNING: the block") == bool(warning)
    assert not warning or f"Applies at layers.0.{slot} {warning}" in err


class Checkpointed(code.Attention):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.slow
def test_a_block_may_checkpoint_itself_on_packed_samples(run):
    rows = [list(range(length)) for length in (5, 9, 17, 3)]
    plain, again = (
        run(LLAMA, base=WITHOUT_DATA, train_data=rows, spec=lambda c, n, k=k: {"attention": k(c)})
        for k in (code.Attention, Checkpointed)
    )
    assert again.losses == plain.losses


def compiled(config, layer):
    blocks = (code.varied if layer else code.copies)(config, layer)
    return {slot: torch.compile(block, backend="aot_eager") for slot, block in blocks.items()}


def uncompiled(config, layer):
    return {slot: block._orig_mod for slot, block in compiled(config, layer).items()}


@pytest.mark.slow
def test_a_compiled_block_resumes_the_run_of_a_plain_one(run):
    whole = run(LLAMA, *run.saves, spec=uncompiled)
    resumed = run(LLAMA, *run.resumes, spec=compiled)
    assert resumed.losses == pytest.approx(whole.losses[3:], rel=1e-6)


class Noisy(code.SwiGLU):
    def forward(self, x):
        noise = torch.rand(())
        assert self.all_reduce(noise.clone()) == noise * torch.distributed.get_world_size()
        return super().forward(x) * noise


noisy = mlp(Noisy)


@pytest.mark.slow
def test_ranks_that_share_a_blocks_tokens_draw_the_same_numbers():
    job = launch(TINY_JOB, TP2, SP, f"--train-iters 1 --spec {__name__}:noisy", ranks=2)
    assert len(job.losses) == 1


class TorchAttention(nn.MultiheadAttention):
    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return super().forward(x, x, x, attn_mask=mask)[0]


def torch_attention(config, layer):
    return {"attention": TorchAttention(config.hidden_size, 2, dropout=0.5, batch_first=True)}


fixed_dropout = mlp(lambda config: Applies(nn.functional.dropout))


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["torch_attention", "fixed_dropout"])
def test_verify_never_takes_dropout_for_a_mismatch(spec, capfd):
    exit_code, output = (
        verify(f"--world-size 2 --spec {__name__}:{spec}"),
        "".join(capfd.readouterr()),
    )
    assert "MISMATCH" not in output
    assert bool(exit_code) == ("it draws random numbers" in output) == (spec == "fixed_dropout")


def test_a_width_that_tp_cannot_split_is_refused():
    with pytest.raises(
        ConfigError, match="2 does not divide the 33 features of weight in the block"
    ):
        with_spec(tiny_config(tp=2), mlp(lambda config: ColumnParallelLinear(32, 33)))


@pytest.mark.parametrize(
    ("words_", "message"),
    [
        ("megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec", "Megatron's own layer"),
        ("local", "Megatron's own layer"),
        ("my_blocks", "names no function"),
    ],
)
def test_a_spec_that_is_not_the_users_is_refused(words_, message):
    with pytest.raises(ConfigError, match=message):
        parse(words(TINY_JOB, "--spec", words_), world_size=1)


@pytest.mark.slow
def test_a_checkpoint_names_its_blocks_and_is_refused_without_them(run, tmp_path, capsys):
    run(LLAMA, *run.saves, spec=code.varied)
    saves = tmp_path / "saves"
    needed = f"holds the block {MODULE}:Mixed at layers.0.attention.*--spec {MODULE}:varied"
    for flags in (run.resumes, run.saves, ("--pretrained-checkpoint", saves)):
        with pytest.raises(ConfigError, match=needed):
            run(LLAMA, *flags)
    with pytest.raises(ConfigError, match=f"where this run has {MODULE}:Attention"):
        run(LLAMA, *run.resumes, spec=code.copies)
    with pytest.raises(
        ConfigError, match=r"has changed .* up.weight is \[48, 32\] there and \[8, 32"
    ):
        run(LLAMA, *run.resumes, spec=lambda c, n: code.varied(c._replace(ffn_hidden_size=8), n))
    capsys.readouterr()
    for command in (("generate --prompt 1",), ("convert --save", tmp_path / "hf")):
        assert cli.main(words(*command, "--load", saves)) == 2
        assert f"--spec {MODULE}:varied" in capsys.readouterr().err


@pytest.mark.slow
def test_blocks_can_replace_those_of_a_trained_model(run, tmp_path, capsys):
    run(LLAMA, *run.saves)
    start = ("--train-iters 2 --pretrained-checkpoint", tmp_path / "saves")
    assert run(*start, spec=code.copies).losses == pytest.approx(run(*start).losses, rel=1e-6)
    hook = Weights()
    capsys.readouterr()
    run(*start, "--freeze 'layers.?.attention.*'", spec=mlp(code.Mixed), hooks=[hook])
    notice = "18 tensors of your blocks start from new weights, and 4 from the stored ones"
    assert notice in capsys.readouterr().out
    assert hook.weights["layers.0.mlp.slope"] == pytest.approx(0.7)
    with pytest.raises(ConfigError, match="has no weights for the blocks"):
        run(*start, "--lora-rank 2", spec=mlp(code.Mixed))
    with pytest.raises(
        ConfigError, match=r"was trained without the block .* --pretrained-checkpoint"
    ):
        run(LLAMA, *run.resumes, spec=code.copies)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", f"{TP2} {SP}", CP2, PP2])
def test_generation_through_blocks_gives_the_built_in_models_tokens(run, tmp_path, layout):
    run(LLAMA, "--init-method-std 0.3", *run.saves)
    prompts = (
        "--prompt '1 2 3 4 5' --prompt 7 --prompt '9 8 7 6 5 4 3 2 1 9 8 7 6' --max-new-tokens 6"
    )

    def tokens(*flags, ranks=1):
        metrics = tmp_path / f"texts-{len(flags)}.jsonl"
        argv = (prompts, "--load", tmp_path / "saves", "--metrics-file", metrics, *flags)
        job = launch(*argv, ranks=ranks, command="generate", main=_without_cache)
        return [record["tokens"] for record in job.events("generation")]

    expected = tokens()
    assert [len(each) for each in expected] == [6, 6, 3]
    assert tokens(layout, f"--spec {MODULE}:copies", ranks=2 if layout else 1) == expected


def _without_cache(argv):
    return cli.main(argv[: argv.index("--data-cache-path")])


@pytest.mark.slow
def test_a_dry_run_counts_the_blocks(tmp_path):
    def parameters(*flags):
        job = launch(TINY_JOB, LLAMA, "--dry-run", *flags)
        return job.events("plan")[0]["parameters"]

    assert parameters(f"--spec {MODULE}:copies") == parameters()
    mlp_size, mixed = 3 * 32 * 48, 33 * 32 + 33 * 48 + 49 * 32 + 1 + 48 + 33 + 32
    expected = parameters() + 2 * (mixed + 33 * 32 - mlp_size - 4 * 32 * 32)
    assert parameters(f"--spec {MODULE}:varied") == expected
