"""Megatron's torch_dist weights load under any layout, with no code run and nothing overwritten."""

import os
import pickle
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_lite.checkpoint.chunks import read_rows
from megatron_lite.checkpoint.megatron import open_megatron
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.errors import CheckpointError, ConfigError
from tests.checkpoint.models import PLAN, our_logits
from tests.checkpoint.support import TRACKER, assert_same_logits, contents, flip_byte, refusal
from tests.support import GOLDEN, LLAMA, golden, launch

FOLDERS = {"gpt": "gpt_torch_dist_0.20", "llama": "llama_torch_dist_0.16"}
FLAGS = {
    case["name"]: shlex.join(case["flags"]) + " --tokenizer-type NullTokenizer --vocab-size 128"
    for case in golden("models")["cases"]
}
TOKENS = torch.zeros(1, 12, dtype=torch.int64)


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
