"""DPO's losses, gradients and scores on real ranks, in fp64, against transformers.

Each job takes two steps on all of its pairs, since at the first every margin is zero.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.hf.tensors import hf_tensors
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import DpoConfig
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.recipes import build_workload
from megatron_lite.spec import loss_chunks
from megatron_lite.spec.model import spec_of
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.checkpoint.lora.adapters import save_adapter
from tests.data.dpo.pairs import DpoOracle, pairs
from tests.data.sft.chats import write_rows
from tests.support import words

ROWS, HELD_OUT = pairs(7), pairs(5, seed=1)
SGD = "--optimizer sgd --clip-grad 0 --weight-decay 0 --lr-decay-style constant --train-iters 2"
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
CP2, EP2 = "--context-parallel-size 2", "--expert-model-parallel-size 2"
ZERO_3, ZERO_BUBBLE = "--use-megatron-fsdp", "--pipeline-schedule zero-bubble"


@dataclass(frozen=True)
class Case:
    kind: str = "sigmoid"
    beta: float = 0.1
    sft_weight: float = 0.0
    lr: float = 0.05
    size: int = len(ROWS)
    flags: str = ""
    frozen: str = ""  # in transformers' names
    chunk_rows: int = loss_chunks.CPU_ROWS
    lora_tokens: tuple | None = None  # with LoRA: the tokens whose rows train too


CASES = {
    "sigmoid": Case(),
    "hinge, in one microbatch": Case("hinge", 0.2, lr=0.02, flags="--micro-batch-size 8"),
    "ipo with the SFT term": Case("ipo", 0.5, 0.3, lr=0.01),
    "pairs longer than a chunk": Case(flags="--micro-batch-size 2", chunk_rows=8),
    "idle ranks": Case(size=1),
    "frozen output": Case(sft_weight=0.5, flags="--freeze output*", frozen="lm_head.weight"),
    "LoRA": Case(lora_tokens=(), flags="--lora-dropout 0.5"),
    "LoRA with tokens' rows": Case(lora_tokens=(1, 300)),
}


def slow(*values, id):
    return pytest.param(values, id=id, marks=pytest.mark.slow)


LAYOUTS = [
    pytest.param(("chat_model", 1, ""), id="alone"),
    slow("chat_model", 2, CP2, id="cp2"),
    slow("chat_model", 3, "", id="dp3"),
    slow("chat_model", 2, TP2, id="tp2"),
    slow("chat_model", 4, f"{TP2} {CP2} --sequence-parallel", id="tp2-cp2"),
    slow("chat_model", 4, f"{PP2} --use-distributed-optimizer", id="pp2-dp2"),
    slow("chat_model", 2, f"{PP2} {ZERO_BUBBLE}", id="zero-bubble"),
    slow("chat_model", 2, ZERO_3, id="zero-3"),
    slow("sparse_chat_model", 2, EP2, id="ep2"),
]


@cache
def adapter_of(model, tokens):
    """PEFT's, with random values in both factors. It is part of the reference model."""
    if tokens is None:
        return None
    rows = {"embed_tokens": list(tokens), "lm_head": list(tokens)} if tokens else None
    folder = model.with_name(f"{model.name}-adapter-{len(tokens)}")
    modules = ["q_proj", "v_proj", "o_proj"]
    return save_adapter(model, folder, target_modules=modules, trainable_token_indices=rows)


def our_names(config, family, key):
    """The tensors that make up one of transformers' or PEFT's."""
    key, spec = key.removeprefix("base_model.model."), spec_of(config)
    if "trainable_tokens" in key:
        return [(spec.output_rows if key.startswith("lm_head") else spec.word_rows).name]
    stack, is_stacked, kind = key.partition(".experts.")
    if is_stacked and kind.endswith("_proj"):  # in memory; files hold each expert by itself
        kinds, experts = kind.split("_")[:-1], range(config.model.num_experts)
        keys = (f"{stack}.experts.{e}.{each}_proj.weight" for e in experts for each in kinds)
        return [name for each in keys for name in our_names(config, family, each)]
    module, _, factor = key.partition(".lora_")
    tensor = hf_tensors(MODEL_FAMILIES[family], config.model)[module + ".weight" * bool(factor)]
    names = [part.name for fused in tensor.slices.values() for part in fused.parts]
    return [names[0].replace("weight", f"lora_{factor[0].lower()}")] if factor else names


def trace_all(jobs):
    traces, usual = [], loss_chunks.CPU_ROWS
    for config, chunk_rows in jobs:
        loss_chunks.CPU_ROWS = chunk_rows
        try:
            traces.append(trace_rank(config, build_workload))
        finally:
            loss_chunks.CPU_ROWS = usual
    return traces


@pytest.fixture(scope="module", params=LAYOUTS)
def done(request, tmp_path_factory):
    """The model's folder, and each case's config and what it gave under one layout."""
    model, ranks, layout = request.param
    model, folder, jobs = request.getfixturevalue(model), tmp_path_factory.mktemp("dpo"), []
    for case in CASES.values():
        adapter = adapter_of(model, case.lora_tokens)
        flags = words(
            *(("--lora-adapter", adapter) if adapter else ()),
            f"{SGD} {layout} --seq-length 96 --global-batch-size {case.size} --lr {case.lr}",
            f"--dpo-loss {case.kind} --dpo-beta {case.beta} --dpo-sft-weight {case.sft_weight}",
            *("--pretrained-checkpoint", model, "--data-cache-path", folder, case.flags),
            *("--data-path", write_rows(folder / f"{case.size}.jsonl", ROWS[: case.size])),
            *("--valid-data-path", write_rows(folder / "valid.jsonl", HELD_OUT)),
        )
        config = parse(flags, recipe=DpoConfig, world_size=ranks).config
        config = replace(config, kernels=replace(config.kernels, dtype="float64"))
        jobs.append((config, case.chunk_rows))
    by_rank = run_on_ranks(ranks, trace_all, jobs) if ranks > 1 else [trace_all(jobs)]
    found = (
        (config, whole_tensors(config, [box for trace in traces for box in trace]))
        for (config, _), *traces in zip(jobs, *by_rank, strict=True)
    )
    return model, dict(zip(CASES, found, strict=True))


@cache
def expected(model, case):
    adapter = adapter_of(model, case.lora_tokens)
    oracle = DpoOracle(model, case.beta, case.kind, case.sft_weight, adapter)
    if case.frozen:
        oracle.model.get_parameter(case.frozen).requires_grad_(False)
    steps = [oracle.step(ROWS[: case.size], case.lr) for _ in range(2)]
    return oracle.model.config.model_type, steps, oracle.score(HELD_OUT)


@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradients_are_those_of_transformers(done, name):
    model, (config, found) = done[0], done[1][name]
    family, steps, score = expected(model, CASES[name])
    for step, (loss, margins, gradients) in enumerate(steps, 1):
        assert found["loss", step, "training loss"] == pytest.approx(loss, rel=1e-9)
        assert found["loss", step, "reward_margin"] == pytest.approx(
            margins.mean().item(), abs=1e-9
        )
        assert found["loss", step, "reward_accuracy"] == (margins > 0).double().mean().item()
        largest = max(gradient.abs().max() for gradient in gradients.values())
        for key, gradient in gradients.items():
            parts = our_names(config, family, key)
            ours = torch.cat([torch.tensor(found["gradients", step, p]) for p in parts])
            assert (ours.view_as(gradient) - gradient).abs().max() <= 1e-9 * largest, key
    for key, value in score.items():
        assert found["loss", 2, f"validation {key}"] == pytest.approx(value, rel=1e-9)


def test_the_first_loss_is_ln_2(done):
    for _, found in (done[1]["sigmoid"], done[1]["LoRA"]):
        assert found["loss", 1, "training loss"] == pytest.approx(math.log(2), rel=1e-12)


def test_the_hinge_is_tried_on_both_sides(chat_model):
    _, (_, (_, margins, _)), _ = expected(chat_model, CASES["hinge, in one microbatch"])
    assert margins.min() < 1 < margins.max()
