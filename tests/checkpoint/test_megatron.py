"""Megatron's torch_dist weights load under any layout, with no code run and nothing overwritten."""

import os
import pickle
import shlex
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_lite.checkpoint.chunks import read_rows
from megatron_lite.checkpoint.megatron.load import open_megatron
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.spec.model import logical_shapes
from tests.checkpoint.models import PLAN, our_logits
from tests.checkpoint.support import TRACKER, assert_same_logits, contents, flip_byte, refusal
from tests.support import DEEPSEEK, GOLDEN, LLAMA, SPARSE_GPT, golden, launch

FOLDERS = {"gpt": "gpt_torch_dist_0.20", "llama": "llama_torch_dist_0.16"}
FLAGS = {
    case["name"]: shlex.join(case["flags"]) + " --tokenizer-type NullTokenizer --vocab-size 128"
    for case in golden("models")["cases"]
}
TOKENS = torch.zeros(1, 12, dtype=torch.int64)
LOCAL_NORM = "mlp.linear_fc1.layer_norm_"
OUTSIDE_LAYERS = {
    "embedding.word.weight": "embedding.word_embeddings.weight",
    "embedding.position.weight": "embedding.position_embeddings.weight",
    "final_norm.weight": "decoder.final_layernorm.weight",
    "final_norm.bias": "decoder.final_layernorm.bias",
    "output.weight": "output_layer.weight",
}


@pytest.fixture
def save_folder(reference_dir, tmp_path):
    source = reference_dir / "golden" / "model" / FOLDERS["llama"]
    (tmp_path / "iter_0000100").mkdir()
    for path in source.iterdir():
        shutil.copyfile(path, tmp_path / "iter_0000100" / path.name)
    (tmp_path / TRACKER).write_text("100")
    return tmp_path


def load(*flags):
    return our_logits([[FLAGS["llama"], *flags]], TOKENS)[0]


@pytest.mark.parametrize("name", FOLDERS)
def test_logits_are_megatrons_under_tp_and_pp(reference_dir, name):
    root = reference_dir / "golden" / "model"
    reference = np.load(GOLDEN / "model" / f"{name}.npz")
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    flags = [FLAGS[name], layout, "--pretrained-checkpoint", root / FOLDERS[name]]
    (logits,) = our_logits([flags], torch.from_numpy(reference["io.tokens"][:, :-1]), ranks=4)
    assert_same_logits(logits, torch.from_numpy(reference["io.logits"]))


def test_a_save_folder_a_release_and_a_finetune_all_load_the_same(save_folder):
    expected = load("--pretrained-checkpoint", save_folder / "iter_0000100")
    assert torch.equal(load("--finetune --load", save_folder), expected)
    (save_folder / "iter_0000100").rename(save_folder / "release")
    (save_folder / TRACKER).write_text("release\n")
    without_padding = load("--vocab-size 100 --pretrained-checkpoint", save_folder)
    torch.testing.assert_close(without_padding, expected[..., :100])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--load {0} --save {0}", "Add --finetune"),
        ("--load {0} --save {0} --finetune", "give --save a folder of its own"),
        ("--save {0}", "holds a checkpoint of Megatron's"),
    ],
)
def test_megatrons_folder_is_never_resumed_or_written_to(save_folder, flags, named):
    before = contents(save_folder)
    job = launch(FLAGS["llama"], PLAN, "--save-interval 1", flags.format(save_folder), check=False)
    assert named in refusal(job)
    assert contents(save_folder) == before


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--num-layers 1", "has the tensor decoder.layers.1."),
        ("--qk-layernorm", "lacks the tensor decoder.layers.0.self_attention.k_layernorm"),
        ("--num-query-groups 4", r"linear_qkv.weight is \[64, 32\], and the model's is \[96, 32\]"),
        ("--vocab-size 200", "embeddings for 128 tokens"),
        ("--use-checkpoint-args", "give the architecture as flags"),
    ],
)
def test_flags_that_describe_another_model_are_refused(save_folder, flags, named):
    with pytest.raises(ConfigError, match=named):
        load(flags, "--pretrained-checkpoint", save_folder)


@pytest.mark.parametrize("damage", [flip_byte, lambda path: os.truncate(path, 999), os.unlink])
def test_a_damaged_file_is_named(save_folder, damage):
    damage(save_folder / "iter_0000100" / "__0_1.distcp")
    with pytest.raises(CheckpointError, match=r"__0_1\.distcp"):
        load("--pretrained-checkpoint", save_folder)


def test_an_index_that_asks_for_a_function_is_refused_and_nothing_runs(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(CheckpointError, match="mkdir, which is not allowed"):
        load("--pretrained-checkpoint", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_older_torch_format_is_refused_by_name(tmp_path):
    (tmp_path / "mp_rank_00").mkdir()
    with pytest.raises(ConfigError, match="--ckpt-format torch_dist"):
        load("--pretrained-checkpoint", tmp_path)


def save_in_halves(folder, tensors):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    state = {k: distribute_tensor(t, mesh, [Shard(axis)]) for k, (t, axis) in tensors.items()}
    dcp.save(
        state | {"optimizer.state.exp_avg": torch.ones(3), "rng_state": 1}, checkpoint_id=folder
    )


def test_a_checkpoint_saved_in_parallel_with_its_optimizer_loads(tmp_path):
    def numbered(*shape):
        return torch.arange(np.prod(shape)).view(shape).float()

    layers = {
        "self_attention.linear_qkv.layer_norm_weight": (numbered(2, 32), 0),
        "self_attention.linear_qkv.weight": (qkv := numbered(2, 64, 32), 1),
        "self_attention.linear_proj.weight": (numbered(2, 32, 32), 2),
        "mlp.linear_fc1.layer_norm_weight": (numbered(2, 32), 0),
        "mlp.linear_fc1.weight": (fc1 := numbered(2, 128, 32), 1),
        "mlp.linear_fc2.weight": (fc2 := numbered(2, 32, 64).bfloat16(), 2),
    }
    tensors = {f"decoder.layers.{key}": value for key, value in layers.items()}
    tensors["embedding.word_embeddings.weight"] = (numbered(16, 32), 0)
    tensors["decoder.final_layernorm.weight"] = (numbered(32), 0)
    run_on_ranks(2, save_in_halves, tmp_path, tensors)
    chunks, rows = open_megatron(tmp_path, replace(LLAMA, vocab_size=10, tied_embeddings=True))
    assert rows == 16
    for name, expected in {
        "attention.k": torch.cat([qkv[1, 16:24], qkv[1, 48:56]]),
        "mlp.up": fc1[1, 64:],
        "mlp.down": fc2[1].float(),
    }.items():
        assert torch.equal(read_rows(chunks[f"layers.1.{name}.weight"], expected.shape), expected)


def as_megatron_saves(model, weights, mlp_norm):
    """Our logical tensors under Megatron's keys, each with the axis along which to halve it."""

    def joined(name, parts, kind, groups=1):
        found = [weights[key] for part in parts if (key := f"{name}.{part}.{kind}") in weights]
        grouped = [tensor.unflatten(0, (groups, -1)) for tensor in found]
        return torch.cat(grouped, 1).flatten(0, 1) if found else None

    def layer(name, kind):
        experts = [f"{name}.mlp.experts.{number}" for number in range(model.num_experts)]
        groups, is_sparse = model.num_query_groups, f"{name}.mlp.router.weight" in weights
        yield "self_attention.linear_qkv.layer_norm_", joined(name, ["attention_norm"], kind)
        yield "self_attention.linear_qkv.", joined(f"{name}.attention", "qkv", kind, groups)
        yield "self_attention.linear_proj.", joined(name, ["attention.proj"], kind)
        yield mlp_norm if is_sparse else LOCAL_NORM, joined(name, ["mlp_norm"], kind)
        yield "mlp.router.", joined(name, ["mlp.router"], kind)
        yield "mlp.shared_experts.gate_", joined(name, ["mlp.shared_gate"], kind)
        for fc, parts in (("fc1", ["gate", "up"]), ("fc2", ["down"])):
            yield f"mlp.linear_{fc}.", joined(f"{name}.mlp", parts, kind)
            yield (
                f"mlp.shared_experts.linear_{fc}.",
                joined(f"{name}.mlp.shared_expert", parts, kind),
            )
            if joined(experts[0], parts, kind) is not None:
                stack = torch.stack([joined(expert, parts, kind) for expert in experts])
                yield f"mlp.experts.experts.linear_{fc}.", stack

    layers = [
        {
            key + kind: tensor
            for kind in ("weight", "bias", "expert_bias")
            for key, tensor in layer(f"layers.{number}", kind)
            if tensor is not None
        }
        for number in range(model.num_layers)
    ]
    if model.moe_layer_freq:
        saved = {f"{n}.{key}": t for n, each in enumerate(layers) for key, t in each.items()}
    else:
        saved = {key: torch.stack([each[key] for each in layers]) for key in layers[0]}
    saved = {f"decoder.layers.{key}": tensor for key, tensor in saved.items()}
    saved |= {theirs: weights[ours] for ours, theirs in OUTSIDE_LAYERS.items() if ours in weights}
    # Experts are split as under EP (fc1) and ETP (fc2), and the rest along their first axis.
    axes = {"experts.linear_fc1.weight": -3, "experts.linear_fc2.weight": -1}
    return {
        key: (t, axes.get(key.partition("mlp.experts.")[2], 0) % t.ndim) for key, t in saved.items()
    }


def save_each_in_halves(checkpoints):
    for folder, tensors in checkpoints.items():
        save_in_halves(folder, tensors)


def test_experts_load_stacked_or_not_and_under_either_name_of_their_norm(tmp_path):
    models = (SPARSE_GPT, DEEPSEEK, replace(DEEPSEEK, moe_layer_freq=()))
    generator, expected, checkpoints = torch.Generator().manual_seed(0), {}, {}
    for number, (model, norm) in enumerate(product(models, (LOCAL_NORM, "pre_mlp_layernorm."))):
        model, folder = replace(model, vocab_size=16), tmp_path / str(number)
        shapes = logical_shapes(model).items()
        weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes}
        expected[folder] = model, weights
        checkpoints[folder] = as_megatron_saves(model, weights, norm)
    run_on_ranks(2, save_each_in_halves, checkpoints)
    for folder, (model, weights) in expected.items():
        chunks, _ = open_megatron(folder, model)
        loaded = {name: read_rows(chunks[name], weight.shape) for name, weight in weights.items()}
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
        with pytest.raises(ConfigError, match=r"lacks the tensor .*experts\.experts\.\d+\.linear"):
            open_megatron(folder, replace(model, num_experts=12))
