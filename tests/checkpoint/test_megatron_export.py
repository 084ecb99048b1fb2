"""An export to Megatron has its layout, loads back by its own flags, and is whole or absent."""

import errno
import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.megatron import export as exporting
from megatron_lite.config import RopeScaling
from megatron_lite.data.tokenizers import load_tokenizer
from tests.checkpoint import models
from tests.checkpoint.hf.exports import TEXTS, megatron_tokenizers
from tests.checkpoint.megatron_models import MODELS, TOKENS, export, our_outputs, save_model
from tests.checkpoint.models import NULL, PLAN, our_logits
from tests.checkpoint.support import assert_same_logits, contents, flip_byte, iteration
from tests.support import golden, launch, words

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROPE = "--position-embedding-type rope"


def convert(run, folder):
    return cli.main(words("convert --to megatron --load", run, "--save", folder))


def read_with_torch(folder):
    """All tensors, through torch's own reader, and the keys of the other entries."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    sized = {key: entry for key, entry in entries.items() if hasattr(entry, "size")}
    tensors = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in sized.items()}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors, entries.keys() - tensors.keys()


@pytest.mark.parametrize("name", MODELS)
def test_an_export_loads_back_by_its_flags(tmp_path, name):
    run = save_model(tmp_path / "run", MODELS[name])
    exported = our_outputs(shlex.join(export(run, tmp_path / "out")))
    torch.testing.assert_close(
        exported, our_outputs("--pretrained-checkpoint", run), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "folder"), [("gpt", "gpt_torch_dist_0.20"), ("llama", "llama_torch_dist_0.16")]
)
def test_megatrons_own_checkpoint_comes_back_as_it_was(reference_dir, tmp_path, name, folder):
    source = reference_dir / "golden" / "model" / folder
    (flags,) = (case["flags"] for case in golden("models")["cases"] if case["name"] == name)
    plan = "--tokenizer-type NullTokenizer --vocab-size 128 --seq-length 12 --save-interval 1"
    launch(
        shlex.join(flags), PLAN, plan, "--pretrained-checkpoint", source, "--save", tmp_path / "run"
    )
    export(tmp_path / "run", tmp_path / "out")
    ours, theirs = read_with_torch(tmp_path / "out" / "release"), read_with_torch(source)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
    assert ours[1] == theirs[1] - {"common_state/shard_0_1"}  # which `common.pt` stands for


def test_the_flags_pass_through_a_shell_and_give_the_same_loss(tmp_path, capsys):
    run, folder = save_model(tmp_path / "run", MODELS["deepseek"]), tmp_path / "it's $HOME; *"
    export(run, folder)
    assert capsys.readouterr().out.endswith((folder / "flags.txt").read_text())
    script = r"""eval "printf '%s\0' $(cat flags.txt)" """
    seen = subprocess.check_output(["sh", "-c", script], cwd=folder, text=True).split("\0")[:-1]
    plan = (PLAN, "--seq-length 16 --log-interval 1")
    (loss,) = launch(*plan, "--pretrained-checkpoint", run).losses
    assert launch(*plan, shlex.join(seen)).losses == [loss]


@pytest.mark.slow
def test_small_chunks_in_many_files_load_under_tp_ep_and_pp(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "CHUNK_ELEMENTS", 7 * 32)
    run = save_model(tmp_path / "run", f"{MODELS['mixtral']} --attention-output-gate")
    flags = exporting.export_megatron(iteration(run, 1), tmp_path / "out", print, None, 50_000)
    assert len(list((tmp_path / "out" / "release").glob("*.distcp"))) > 3
    layout = """--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2
        --expert-model-parallel-size 2 --expert-tensor-parallel-size 1"""
    (logits,) = our_logits([[flags, layout]], TOKENS, ranks=4)
    assert_same_logits(logits, our_outputs("--pretrained-checkpoint", run)["logits"])


def test_norms_have_both_names_and_the_expert_bias_stays_fp32(tmp_path):
    run = save_model(tmp_path / "run", MODELS["deepseek"])
    assert "--bf16" in export(run, tmp_path / "out", "--dtype bfloat16")
    tensors, _ = read_with_torch(tmp_path / "out" / "release")
    for key, tensor in tensors.items():
        assert tensor.dtype == (torch.float32 if "expert_bias" in key else torch.bfloat16)
    for fused, local in {
        "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
        "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
        "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
    }.items():
        assert torch.equal(*(tensors[f"decoder.layers.0.{name}weight"] for name in (fused, local)))


def test_padding_rows_are_the_mean_row(tmp_path):
    export(save_model(tmp_path / "run", MODELS["llama"]), tmp_path / "out")
    tensors, _ = read_with_torch(tmp_path / "out" / "release")
    for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
        torch.testing.assert_close(tensors[key][101:], tensors[key][:101].mean(0).expand(27, -1))


@pytest.mark.parametrize(
    "changes", [{"mlp_bias": False, "activation": "gelu"}, {"qkv_bias": False}]
)
def test_biases_that_only_megatron_needs_are_zeros(tmp_path, capsys, changes):
    run = save_model(tmp_path / "run", "", **changes)
    flags = shlex.join(export(run, tmp_path / "out"))
    assert "those that the model lacks are zeros" in capsys.readouterr().out
    torch.testing.assert_close(our_outputs(flags), our_outputs("--pretrained-checkpoint", run))


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--num-experts 2", "add --no-bias-gelu-fusion there"),
        ("--multi-latent-attention --qk-layernorm", "adds a norm before MLA's queries"),
    ],
)
def test_what_megatron_may_run_in_another_way_draws_a_warning(tmp_path, capsys, flags, warning):
    export(save_model(tmp_path / "run", flags), tmp_path / "out")
    assert warning in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_keeps_its_rows_beyond_the_tokenizers(tmp_path):
    models.save_random_model("qwen2", tmp_path / "hf")
    start = ("--pretrained-checkpoint", tmp_path / "hf", NULL, "--vocab-size 90")
    launch(PLAN, *start, "--seq-length 16 --save-interval 1 --save", tmp_path / "run")
    logits = our_outputs(shlex.join(export(tmp_path / "run", tmp_path / "out")))["logits"]
    assert_same_logits(logits, models.their_logits(tmp_path / "hf", TOKENS))


def test_each_tokenizer_comes_along_and_added_tokens_keep_their_rows(tmp_path):
    plain = megatron_tokenizers(tmp_path)
    added = replace(plain[0], add_special_tokens=("<|tool|>",))
    for number, tokenizer in enumerate([*plain, added]):
        run = save_model(tmp_path / f"run{number}", "", tokenizer)
        flags = shlex.join(export(run, tmp_path / f"out{number}"))
        expected = our_outputs("--pretrained-checkpoint", run)
        shutil.rmtree(run)
        torch.testing.assert_close(our_outputs(flags), expected, rtol=0, atol=0)
        exported = parse(words(PLAN, "--seq-length 16", flags), world_size=1).config.tokenizer
        ids = (load_tokenizer(t).encode_batch([*TEXTS, "<|tool|>"]) for t in (exported, tokenizer))
        assert next(ids) == next(ids)


def test_multi_token_prediction_is_left_out_with_a_notice(tmp_path, capsys):
    flags = shlex.join(export(save_model(tmp_path / "run", MODELS["deepseek"]), tmp_path / "out"))
    whole = our_outputs(flags)
    assert "left out" not in capsys.readouterr().out
    assert torch.equal(our_outputs(flags, "--mtp-num-layers 0")["logits"], whole["logits"])
    assert "left out from depth 1; --mtp-num-layers 2 loads" in capsys.readouterr().out
    assert torch.equal(our_outputs(flags, "--mtp-num-layers 1")["mtp"], whole["mtp"][:32])
    deeper = "--mtp-num-layers 3 --seq-length 16 --save-interval 1 --moe-router-bias-update-rate 0"
    launch(PLAN, flags, deeper, "--save", tmp_path / "deeper")
    hidden = our_outputs("--pretrained-checkpoint", tmp_path / "deeper")["mtp"]
    assert torch.equal(hidden[:48], whole["mtp"])


@pytest.mark.parametrize(
    ("flags", "changes", "named"),
    [
        ("--qk-layernorm --qk-layernorm-across-heads", {}, "--qk-layernorm-across-heads"),
        ("--softmax-scale 0.1 --parallel-residual", {}, "--parallel-residual; --softmax-scale 0.1"),
        ("--norm-placement sandwich", {}, "--norm-placement sandwich"),
        ("--final-logit-softcapping 30", {}, "--final-logit-softcapping 30"),
        ("", {"activation": "geglu_tanh"}, "geglu_tanh"),
        (f"{ROPE} --rotary-base 10.5", {}, "--rotary-base 10.5, which is not a whole number"),
        (ROPE, {"rope_scaling": RopeScaling(high_freq_factor=3.0)}, "high_freq_factor 3"),
        (f"{MODELS['gpt_oss']} --rotary-interleaved", {}, "--rotary-interleaved with YaRN"),
        (f"{MODELS['gpt_oss']} --yarn-attention-factor 2", {}, "attention_factor 2"),
        (f"{MODELS['llama']} --activation-func-clamp-value 2", {}, "--swiglu and no experts"),
        (f"{MODELS['gpt_oss']} --mtp-num-layers 1", {}, "--mtp-num-layers with"),
        (MODELS["qwen_moe"], {"mlp_bias": True}, "biases and a shared expert"),
        (MODELS["deepseek"], {"latent_norm_epsilon": 0.1}, "--attention-latent-norm-epsilon"),
        (MODELS["deepseek"], {"rotary_interleaved": False}, "rotates halves"),
        (MODELS["deepseek"], {"qkv_bias": True}, "a bias on the latents"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_what_megatron_cannot_express_is_refused_by_name(tmp_path, capsys, flags, changes, named):
    assert convert(save_model(tmp_path / "run", flags, **changes), tmp_path / "out") == 2
    assert named in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


@pytest.mark.parametrize("sample", ["version_1", "version_1_sft", "version_2_tiktoken"])
def test_stored_samples_export_and_load_back(tmp_path, sample):
    run, tokens = Path(__file__).with_name(sample), TOKENS[:, :8] % 32
    flags = shlex.join(export(run, tmp_path / "out"))
    assert torch.equal(*our_logits([[flags], ["--pretrained-checkpoint", run]], tokens))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(folder, tmp_path, capsys):
    flip_byte(iteration(folder, 6) / "rank_00000.safetensors", 20_000)
    export(folder, tmp_path / "out")
    assert "falling back" in capsys.readouterr().out
    export(folder, tmp_path / "4", "--ckpt-step 4")
    assert contents(tmp_path / "out" / "release") == contents(tmp_path / "4" / "release")


@pytest.mark.parametrize("target", ["megatron", "hf"])
def test_a_full_disk_leaves_nothing_and_exports_no_older_checkpoint(
    folder, tmp_path, capsys, monkeypatch, target
):
    def fail_once(descriptor):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_once)
    assert (
        cli.main(words("convert --to", target, "--load", folder, "--save", tmp_path / "out")) == 1
    )
    assert "No space left on device" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]
