"""--moe-use-upcycling makes Megatron's experts of any dense model, once, in any layout."""

import shlex
from dataclasses import replace

import pytest
import torch

from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.errors import ConfigError
from tests.arguments.support import PRETRAIN, parsed
from tests.checkpoint.hf.exports import save_random
from tests.checkpoint.models import NULL, PLAN, TOKENS, our_logits, their_logits
from tests.checkpoint.support import (
    assert_identical,
    assert_same_logits,
    contents,
    iteration,
    refusal,
    tensors_in,
)
from tests.support import GPT, TINY_JOB, golden, launch

UPCYCLE = "--moe-use-upcycling --num-experts 4"
HALVES = f"{UPCYCLE} --moe-upcycling-granularity 2"
EP = "--expert-model-parallel-size 2"
TP = "--tensor-model-parallel-size 2 --sequence-parallel"


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_whole_copies_compute_what_the_hugging_face_model_does(models, family):
    (logits,) = our_logits([["--pretrained-checkpoint", models / family, NULL, UPCYCLE]])
    assert_same_logits(logits, their_logits(models / family))


def test_an_upcycled_mistral_is_exported_as_a_mixtral_with_its_window(models, tmp_path):
    source = ("--pretrained-checkpoint", models / "mistral", NULL, PLAN, "--seq-length 8")
    launch(*source, UPCYCLE, "--save-interval 1 --save", tmp_path / "run")
    target = export_huggingface(iteration(tmp_path / "run", 1), tmp_path / "out", print)
    assert target.model_type == "mixtral"
    tokens = TOKENS.view(1, -1)[:, :128]  # longer than the window
    assert_same_logits(*(their_logits(f, tokens) for f in (tmp_path / "out", models / "mistral")))


def test_slices_of_a_squared_relu_compute_what_the_dense_model_does(tmp_path):
    """Its MLP is cubic in its weights, so the scale makes up for the router's weights exactly."""
    save_random(replace(GPT, activation="squared_relu"), tmp_path)
    source = ["--pretrained-checkpoint", tmp_path]
    quarters = "--moe-use-upcycling --num-experts 12 --moe-router-topk 8 --moe-ffn-hidden-size 16"
    commands = [source, [*source, HALVES], [*source, quarters, "--moe-layer-freq 2"]]
    dense, *upcycled = our_logits(commands)
    for logits in upcycled:
        assert_same_logits(logits, dense)


def test_megatrons_checkpoint_is_upcycled(reference_dir):
    (case,) = (case for case in golden("models")["cases"] if case["name"] == "llama")
    flags = [shlex.join(case["flags"]), "--tokenizer-type NullTokenizer --vocab-size 128 --load"]
    flags.append(reference_dir / "golden" / "model" / "llama_torch_dist_0.16")
    dense, upcycled = our_logits([[*flags, "--finetune"], [*flags, UPCYCLE]], TOKENS[:, :12])
    assert_same_logits(upcycled, dense)


@pytest.mark.parametrize(
    ("family", "flags", "scale", "layout"),
    [
        ("qwen3", "", 2 ** (1 / 3), f"{TP} {EP} --use-distributed-optimizer"),
        ("qwen3", "", 2 ** (1 / 3), f"{EP} --use-megatron-fsdp"),
        (
            "gpt2",
            "--moe-router-pre-softmax",
            (4 * 2 / 2) ** (1 / 2),
            f"{EP} --pipeline-model-parallel-size 2",
        ),
    ],
)
@pytest.mark.slow
def test_the_weights_are_megatrons_in_any_layout(models, tmp_path, family, flags, scale, layout):
    def saved(name, *more, ranks=1):
        source = ("--pretrained-checkpoint", models / family, NULL, PLAN, "--seq-length 8")
        launch(*source, *more, "--save-interval 1 --save", tmp_path / name, ranks=ranks)
        return tensors_in(iteration(tmp_path / name, 1))

    experts = (HALVES, flags, "--moe-shared-expert-intermediate-size 8")
    dense, alone = saved("dense"), saved("alone", *experts)
    split = saved("split", *experts, layout, ranks=4)
    for name in (name for name in alone if not name.startswith("exp_avg")):
        weight = alone[name]
        assert torch.equal(weight, split[name]), name
        if ".experts." in name:
            layer, _, rest = name.partition(".experts.")
            number, _, tensor = rest.partition(".")
            expected = dense[f"{layer}.{tensor}"]
            if tensor != "down.bias":
                expected = scale * expected.chunk(2, int(tensor == "down.weight"))[int(number) % 2]
            torch.testing.assert_close(weight, expected)
        elif ".router." in name:
            assert torch.equal(weight[0::2], weight[1::2])
            assert not torch.equal(weight[0], weight[2])
        elif ".shared_expert." in name:
            assert (weight.std() > 1e-3) == name.endswith("weight")
        else:
            assert torch.equal(weight, dense[name])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["ours", "hugging face"])
def test_the_same_command_resumes_and_does_not_upcycle_again(unbroken, models, tmp_path, source):
    if source == "ours":
        flags = (TINY_JOB, "--ffn-hidden-size 64 --load", unbroken[0])
    else:
        flags = ("--pretrained-checkpoint", models / "qwen3", NULL, PLAN, "--seq-length 8")
    flags += (HALVES, "--train-iters 4 --lr 1e-2 --log-interval 1 --save-interval 2")
    whole = launch(*flags, "--save", tmp_path / "whole")
    first = launch(*flags, "--exit-interval 2 --save", tmp_path / "parts")
    second = launch(*flags, "--save", tmp_path / "parts")
    assert ("upcycling: each" in first.output, "upcycling: each" in second.output) == (True, False)
    assert first.losses + second.losses == whole.losses
    assert_identical(iteration(tmp_path / "parts", 4), iteration(tmp_path / "whole", 4))


@pytest.mark.slow
def test_a_run_goes_on_without_the_flag_as_in_megatron(unbroken, tmp_path):
    flags = (TINY_JOB, "--ffn-hidden-size 64 --num-experts 4 --save-interval 2 --save", tmp_path)
    launch(*flags, HALVES, "--exit-interval 4 --load", unbroken[0])
    assert len(launch(*flags, "--load", tmp_path).losses) == 2
    job = launch(*flags, HALVES, "--load", tmp_path, "--save", tmp_path / "again", check=False)
    assert "has experts already" in refusal(job)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--load {0} --save {0}", "give --save a folder of its own"),
        ("--load {0} --moe-upcycling-granularity 2", "MLPs of width 128, not 256"),
        ("--load {0}/typo", "holds no checkpoint, and --moe-use-upcycling needs one"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_and_left_alone(folder, flags, named):
    before = contents(folder)
    job = launch(TINY_JOB, UPCYCLE, "--save-interval 2", flags.format(folder), check=False)
    assert named in refusal(job)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-upcycling-granularity 2",
        "--ffn-hidden-size 24",
        "--moe-ffn-hidden-size 24",
        "--ffn-hidden-size 48 --moe-ffn-hidden-size 24",
        "--ffn-hidden-size 24 --moe-upcycling-granularity 2",
        "--ffn-hidden-size 24 --moe-ffn-hidden-size 24 --moe-upcycling-granularity 2",
        "--ffn-hidden-size 48 --moe-ffn-hidden-size 24 --moe-upcycling-granularity 2",
    ],
)
def test_each_way_to_ask_for_halves(models, flags):
    commands = [(PLAN, NULL, "--seq-length 8 --pretrained-checkpoint", models / "qwen3")]
    if "--ffn" in flags and flags != "--ffn-hidden-size 24":  # so the flags give the dense width
        commands.append((PRETRAIN, "--load dense"))
    for command in commands:
        model = parsed(*command, UPCYCLE, flags).config.model
        assert (model.ffn_hidden_size, model.moe_ffn_hidden_size) == (48, 24)


@pytest.mark.parametrize(
    ("family", "flags", "named"),
    [
        ("qwen3", "--moe-use-upcycling", "needs --num-experts"),
        ("qwen3", f"{UPCYCLE} --moe-upcycling-granularity 5", "width 48.* as 1, 2 or 4"),
        ("qwen3", f"{HALVES} --moe-ffn-hidden-size 12", "--moe-ffn-hidden-size 12 and --moe-up"),
        ("qwen3", f"{UPCYCLE} --moe-upcycling-granularity 3", "give --num-experts 6"),
        ("qwen3", f"{UPCYCLE} --moe-router-topk 5", "is above --num-experts 4"),
        ("qwen3", f"{UPCYCLE} --num-layers 3", "--num-layers 3 conflicts"),
        ("qwen3", "--num-experts 4", "add --moe-use-upcycling"),
        ("mixtral", UPCYCLE, "has experts already"),
        (None, f"{PRETRAIN} {UPCYCLE}", "add --load or --pretrained-checkpoint"),
    ],
)
def test_impossible_flags_are_refused_before_any_rank_starts(models, family, flags, named):
    source = ("--pretrained-checkpoint", models / family) if family else ()
    with pytest.raises(ConfigError, match=named):
        parsed(NULL, "--dry-run --seq-length 8 --micro-batch-size 1", *source, flags)


def test_a_dry_run_plans_the_sparse_model(models):
    def parameters(*flags):
        source = ("--pretrained-checkpoint", models / "qwen3", NULL, PLAN, "--seq-length 8")
        (plan,) = launch(*source, "--dry-run", *flags).events("plan")
        return plan["parameters"]

    # In each of 2 layers: a second copy of three 48 x 32 matrices, and a router.
    assert parameters(HALVES, EP, "--world-size 2") - parameters() == 2 * (3 * 48 * 32 + 4 * 32)
