"""Sparse models in and out: both spellings of their experts, and one expert in memory at a time."""

import ctypes
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.checkpoint.chunks import load_shards
from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.checkpoint.hf.load import open_huggingface
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import ModelSource
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.formats.huggingface import describe
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import logical_shapes
from tests.checkpoint.hf.exports import save_random
from tests.checkpoint.models import (
    NULL,
    SPARSE_FAMILIES,
    our_logits,
    save_random_model,
    their_logits,
)
from tests.checkpoint.support import assert_same_logits, edited, hf_config_of, iteration
from tests.support import SPARSE

STATM = Path("/proc/self/statm")
M_MMAP_THRESHOLD = -3
MIXTRAL = MODEL_FAMILIES["mixtral"]
SPELLINGS = {"apart": MIXTRAL, "fused": replace(MIXTRAL, tensors=MIXTRAL.other_spelling)}


def keys_in(folder):
    return {key for path in folder.glob("*.safetensors") for key in load_file(path)}


@pytest.mark.parametrize("family", [name for name in SPARSE_FAMILIES if name != "gpt_oss"])
def test_experts_load_apart_and_fused(models, tmp_path, family):
    save_random_model(family, fused := tmp_path / "fused", fused_experts=True)
    for folder, part in ((fused, "mlp.experts.gate_up_proj"), (models / family, ".experts.3.")):
        assert any(part in key for key in keys_in(folder))
        (logits,) = our_logits([["--pretrained-checkpoint", folder, NULL]])
        assert_same_logits(logits, their_logits(models / family))


def test_a_stack_of_another_size_is_named(tmp_path):
    save_random_model("olmoe", tmp_path / "fused", fused_experts=True)
    folder = edited(tmp_path / "fused", tmp_path / "edited", intermediate_size=24)
    with pytest.raises(CheckpointError, match=r"gate_up_proj is \[4, 96, 32\], .* \[4, 48, 32\]"):
        our_logits([["--pretrained-checkpoint", folder, NULL]])


def test_the_table_writes_either_spelling_as_transformers_does(tmp_path, monkeypatch):
    save_random(SPARSE, tmp_path / "run")
    for name, family in SPELLINGS.items():
        monkeypatch.setitem(MODEL_FAMILIES, "mixtral", family)
        export_huggingface(iteration(tmp_path / "run", 1), tmp_path / name, print)
        save_random_model("mixtral", theirs := tmp_path / f"{name}-theirs", name == "fused")
        assert keys_in(tmp_path / name) == keys_in(theirs)
    assert torch.equal(their_logits(tmp_path / "fused"), their_logits(tmp_path / "apart"))


class MemoryGrowth(TorchDispatchMode):
    """The process's resident bytes, mapped files included, read after every tensor operation."""

    def __init__(self):
        super().__init__()
        self.readings = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.readings.append(int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        return result

    @property
    def peak(self):
        return max(self.readings) - self.readings[0]


def growth_in_export_and_import(folder, model):
    # With a fixed threshold glibc returns large blocks when they are freed, and not by chance.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    shapes, peaks = logical_shapes(model), []
    shards = [ShardedTensor(n, s, (0,) * len(s), torch.ones(s)) for n, s in shapes.items()]
    for name, family in SPELLINGS.items():
        MODEL_FAMILIES["mixtral"] = family
        with MemoryGrowth() as exporting:
            export_huggingface(iteration(folder / "run", 1), folder / name, print)
        MODEL_FAMILIES["mixtral"] = MIXTRAL
        with MemoryGrowth() as importing:
            described = describe(hf_config_of(folder / name), name)
            source = ModelSource(str(folder / name))
            load_shards(shards, open_huggingface(source, described, 0, print))
        peaks += [exporting.peak, importing.peak]
    return peaks


@pytest.mark.slow
@pytest.mark.skipif(not STATM.exists(), reason="resident memory is read from Linux's /proc")
def test_one_expert_is_in_memory_at_a_time(tmp_path):
    sizes = {"hidden_size": 256, "ffn_hidden_size": 4096, "moe_ffn_hidden_size": 4096}
    model = save_random(replace(SPARSE, num_layers=1, num_experts=16, **sizes), tmp_path / "run")
    expert_bytes = 3 * 256 * 4096 * 4
    (peaks,) = run_on_ranks(1, growth_in_export_and_import, tmp_path, model)
    assert max(peaks) < 2 * expert_bytes  # the buffers of reads, and the allocator's slack
