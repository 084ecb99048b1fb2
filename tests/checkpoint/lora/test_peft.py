"""Adapters from PEFT and back to it, against PEFT's own logits and gradients."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import megatron_lite
from megatron_lite.arguments.parse import parse
from megatron_lite.commands import convert
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.checkpoint.hf.exports import EXAMPLES, save_random
from tests.checkpoint.lora.adapters import EXPERTS, InFloat64, peft_logits, peft_model, save_adapter
from tests.checkpoint.models import (
    FAMILIES,
    NULL,
    PLAN,
    SPARSE_FAMILIES,
    our_logits,
    their_logits,
)
from tests.support import words

TRAIN = "--mock-data --seq-length 16 --micro-batch-size 2 --train-iters 2 --lr 3e-2 --eval-iters 0"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def train(save, *flags, vocabulary=NULL):
    megatron_lite.pretrain(words(TRAIN, vocabulary, "--save-interval 2 --save", save, *flags))
    return save


def export(run, to):
    folder = run.with_name(f"{run.name}-{to}")
    assert convert.main(words("--load", run, "--save", folder, "--to", to)) == 0
    return folder


def logits_of(source, vocabulary=NULL):
    """With the adapters unmerged."""
    return our_logits([(vocabulary, "--lora-adapter", source)])[0]


def quick(names, *chosen):
    return [n if n in chosen else pytest.param(n, marks=pytest.mark.slow) for n in names]


@pytest.mark.parametrize("family", quick(FAMILIES, "gpt2", "qwen3_moe"))
def test_an_adapter_comes_from_peft_trains_and_goes_back(models, family, tmp_path):
    options = {}
    if family in SPARSE_FAMILIES:
        router = "mlp.router.weight" if family == "gpt_oss" else "mlp.gate.weight"
        options = {"target_modules": ["o_proj"], "target_parameters": [*EXPERTS, router]}
    adapter = save_adapter(models / family, tmp_path / "peft", **options)
    expected = peft_logits(adapter)
    assert (expected - their_logits(models / family)).abs().max() > 0.1
    close(logits_of(adapter), expected)
    close(our_logits([(NULL, "--pretrained-checkpoint", adapter)])[0], expected)

    run = train(tmp_path / "run", "--lora-adapter", adapter)
    trained = logits_of(run)
    assert (trained - expected).abs().max() > 0.1
    close(peft_logits(export(run, "peft")), trained)
    close(their_logits(export(run, "hf")), trained)


@pytest.mark.parametrize("family", quick(EXAMPLES, "gpt_neox"))
def test_a_base_of_our_own_is_exported_beside_its_adapter(family, tmp_path):
    save_random(EXAMPLES[family], tmp_path / "base")
    run = train(tmp_path / "run", "--pretrained-checkpoint", tmp_path / "base", "--lora-rank 2")
    folder = export(run, "peft")
    close(peft_logits(folder), logits_of(run))
    moved = folder.rename(tmp_path / "moved")
    close(logits_of(moved), logits_of(run))


def test_an_adapter_on_an_adapter_is_exported_as_one(models, tmp_path):
    flags = "--lora-rank 2 --lora-alpha 7 --lora-target-modules q_proj up_proj"
    first = train(tmp_path / "first", "--pretrained-checkpoint", models / "llama3", flags)
    flags = "--lora-rank 3 --lora-target-modules q_proj layers.1.self_attn.v_proj"
    second = train(tmp_path / "second", "--pretrained-checkpoint", first, flags)
    folder = export(second, "peft")
    close(peft_logits(folder), logits_of(second))
    close(logits_of(folder), logits_of(second))
    assert not (folder / "base").exists()


def test_only_the_targets_change(models, tmp_path):
    flags = "--lora-rank 2 --lora-target-modules q_proj v_proj"
    run = train(tmp_path / "run", "--pretrained-checkpoint", models / "mistral", flags)
    before, after = (
        load_file(f / "model.safetensors") for f in (models / "mistral", export(run, "hf"))
    )
    changed = [key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])]
    assert sorted(changed) == ["q_proj", "q_proj", "v_proj", "v_proj"]
    config = json.loads((export(run, "peft") / "adapter_config.json").read_text())
    assert (config["target_modules"], config["r"], config["lora_alpha"]) == (
        ["q_proj", "v_proj"],
        2,
        2,
    )


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        (
            "llama3",
            None,
            {"use_rslora": True, "layers_to_transform": [1], "target_modules": ATTENTION},
        ),
        ("llama3", None, {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"0.mlp.up_proj": 1}}),
        ("llama3", None, {"trainable_token_indices": [7, 3]}),
        ("mistral", None, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 5]}}),
        ("llama3", 104, {"trainable_token_indices": [102]}),
        ("mistral", 104, {}),
    ],
    ids=str,
)
def test_options_of_peft(models, family, size, options, tmp_path):
    adapter = save_adapter(models / family, tmp_path / "peft", size, **options)
    vocabulary = f"--tokenizer-type NullTokenizer --vocab-size {size or 101}"
    close(logits_of(adapter, vocabulary), peft_logits(adapter, resize=size))
    run = train(tmp_path / "run", "--lora-adapter", adapter, vocabulary=vocabulary)
    close(peft_logits(export(run, "peft"), resize=size), logits_of(run, vocabulary))


@pytest.fixture(scope="module")
def plain(models, tmp_path_factory):
    return save_adapter(models / "llama3", tmp_path_factory.mktemp("peft"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora = True is not implemented"),
        ({"bias": "all"}, "bias = 'all' is not implemented"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save = "),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        ({"use_something_new": 1}, "use_something_new = 1 is not"),
        ({"lora_alpha": "16"}, "lora_alpha: expected a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha = nan must be"),
        ({"lora_dropout": 1}, "lora_dropout = 1 must be"),
        ({"alpha_pattern": {"(a+)+": 2}}, "alpha_pattern = "),
        ({"trainable_token_indices": [[1]]}, "expected int"),
        (
            {"base_model_name_or_path": None},
            "does not name its base model; name it with --lora-base",
        ),
        ({"base_model_name_or_path": "/gone"}, "/gone is not a folder.*--lora-base"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(plain, change, message, tmp_path):
    path = shutil.copytree(plain, tmp_path / "peft") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        logits_of(path.parent)


def test_tensors_that_do_not_fit_are_refused(models, plain, tmp_path):
    with pytest.raises(ConfigError, match=r"does not fit .*mistral: the factors of .*q_proj"):
        our_logits([(NULL, "--lora-adapter", plain, "--pretrained-checkpoint", models / "mistral")])
    with pytest.raises(ConfigError, match=r"--lora-rank 4 does not fit the adapter .* which has 3"):
        our_logits([(NULL, "--lora-adapter", plain, "--lora-rank 4")])
    path = shutil.copytree(plain, tmp_path / "peft") / "adapter_model.safetensors"
    tensors, head = load_file(path), "base_model.model.lm_head"
    for changed, message in (
        (
            tensors | {f"{head}.lora_A.weight": torch.zeros(3, 32)},
            "lm_head.lora_A.weight, which is",
        ),
        (tensors | {f"{head}.weight": torch.zeros(101, 32)}, "differs from the base's"),
        (dict(list(tensors.items())[:-1]), "lacks the matrix .*lora_B"),
    ):
        save_file(changed, path)
        with pytest.raises(ConfigError, match=message):
            logits_of(path.parent)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ConfigError, match="truncated"):
        logits_of(path.parent)


def test_a_config_as_windows_saves_it_is_the_same(plain, tmp_path):
    path = shutil.copytree(plain, tmp_path / "peft") / "adapter_config.json"
    path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert torch.equal(logits_of(path.parent), logits_of(plain))


def peft_gradients(adapter, config):
    """The first step's loss, and its gradients by path, from one segment at a time."""
    model = peft_model(adapter).double()
    inner = model.get_base_model()
    inner.set_experts_implementation("eager")  # its grouped product takes no fp64
    losses = []
    with InFloat64():
        inner.model.rotary_emb = type(inner.model.rotary_emb)(inner.config)
        for sample in probe_samples(config, 1):
            cuts = np.cumsum(sample.segments)[:-1]
            for tokens, labels in zip(
                np.split(sample.tokens, cuts), np.split(sample.labels, cuts), strict=True
            ):
                logits, labels = model(torch.tensor(tokens)[None]).logits[0], torch.tensor(labels)
                losses.append(
                    F.cross_entropy(logits, labels, ignore_index=NO_TARGET, reduction="none")[
                        labels != NO_TARGET
                    ]
                )
        (loss := torch.cat(losses).mean()).backward()
    trained = ((n, p.grad) for n, p in inner.named_parameters() if p.requires_grad)
    return loss.item(), {n.replace(".default", "").removesuffix(".weight"): g for n, g in trained}


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama3", 1, ""),
        ("mistral", 2, "--tensor-model-parallel-size 2 --sequence-parallel"),
        pytest.param("llama3", 4, "--tensor-model-parallel-size 4", marks=pytest.mark.slow),
        pytest.param(
            "deepseek_v3",
            4,
            "--pipeline-model-parallel-size 2 --expert-model-parallel-size 2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_gradients_are_those_of_peft(models, family, ranks, layout, tmp_path):
    ids = list(range(1, 101, 3))
    indices = ids if family == "llama3" else {"embed_tokens": ids, "lm_head": ids}
    latent = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    targets = latent if family == "deepseek_v3" else "all-linear"
    adapter = save_adapter(
        models / family, tmp_path, trainable_token_indices=indices, target_modules=targets
    )
    flags = words(
        PLAN, NULL, layout, "--seq-length 16 --global-batch-size 4 --clip-grad 0 --eval-iters 1"
    )
    config = parse([*flags, "--lora-adapter", str(adapter)], world_size=ranks).config
    config = replace(config, kernels=replace(config.kernels, dtype="float64")).with_vocabulary(101)
    traces = run_on_ranks(ranks, trace_rank, config)
    found = whole_tensors(config, [box for trace in traces for box in trace])
    loss, expected = peft_gradients(adapter, config)
    assert found["loss", 1, "training loss"] == pytest.approx(loss, rel=1e-11)

    modules, ours = MODEL_FAMILIES["deepseek_v3"].modules, {}
    rows = "token_adapter.trainable_tokens_delta"
    ends = {"embedding.word.rows": f"model.embed_tokens.{rows}", "output.rows": f"lm_head.{rows}"}
    for (kind, _, name), values in found.items():
        if kind == "gradients" and name not in ends:
            _, layer, *module, factor = name.split(".")
            path = f"model.layers.{layer}.{modules['.'.join(module)]}.lora_{factor[-1].upper()}"
            ours[path] = torch.tensor(values)
        elif kind == "gradients":
            ours[ends[name]] = torch.tensor(values)
    torch.testing.assert_close(ours, expected, atol=1e-11, rtol=1e-9)
