"""Block-FP8 and MXFP4 weights load as the values that transformers' own dequantizers give."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint.hf.dequantize import dequantized
from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.checkpoint.hf.files import StoredTensor
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.huggingface import Quantization
from tests.checkpoint.models import NULL, PLAN, our_logits, their_logits
from tests.checkpoint.support import assert_same_logits, copied, edited, hf_config_of, iteration
from tests.support import launch

WEIGHTS, BLOCK = "model.safetensors", (8, 16)
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(BLOCK)}
FORMS = {"deepseek_v3": FP8, "gpt_oss": {"quant_method": "mxfp4"}}


def random_fp8(shape, scale_type=torch.float32):
    """Values, scales, and what they stand for. transformers takes only whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    grid = [-(-size // side) for size, side in zip(shape, BLOCK, strict=True)]
    whole = torch.randn(grid[0] * BLOCK[0], grid[1] * BLOCK[1]).to(torch.float8_e4m3fn)
    scales = (0.05 + 0.3 * torch.rand(grid)).to(scale_type)
    pair = {"weight": whole, "weight_scale_inv": scales.float()}
    plain, cut = Fp8Dequantize(None).convert(pair)["weight"], tuple(map(slice, shape))
    return whole[cut].contiguous(), scales, plain[cut].contiguous()


def random_mxfp4(shape):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    """For each family, a quantized folder and its unquantized equal."""
    root, result = tmp_path_factory.mktemp("quantized"), {}
    torch.manual_seed(0)
    for family, form in FORMS.items():
        packed = load_file(models / family / WEIGHTS)
        plain = dict(packed)
        for key, values in plain.items():
            if form is FP8 and key.endswith(("_proj.weight", "_mqa.weight")):
                packed[key], packed[f"{key}_scale_inv"], plain[key] = random_fp8(values.shape)
            elif form is not FP8 and key.endswith("_proj"):
                shape = packed.pop(key).shape
                packed[f"{key}_blocks"], packed[f"{key}_scales"], plain[key] = random_mxfp4(shape)
        quantized = edited(models / family, root / "quantized", quantization_config=form)
        result[family] = quantized, copied(models / family, root / "plain")
        for folder, tensors in zip(result[family], (packed, plain), strict=True):
            save_file(tensors, folder / WEIGHTS)
    return result


def load(folder):
    return our_logits([["--pretrained-checkpoint", folder, NULL]])[0]


def in_memory(tensor, dtype):
    return StoredTensor(Path(), tuple(tensor.shape), dtype, tensor.__getitem__)


def slices_of(shape, data):
    edges = (data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)) for size in shape)
    return tuple(slice(*sorted(pair)) for pair in edges)


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e8m0fnu]), st.data())
def test_any_slice_of_an_fp8_matrix_with_ragged_blocks(scale_type, data):
    values, scales, plain = random_fp8((20, 37), scale_type)
    stored = {"w": in_memory(values, "F8_E4M3"), "w_scale_inv": in_memory(scales, "F32")}
    (tensor,) = dequantized(stored, Quantization("fp8", BLOCK)).values()
    slices = slices_of(tensor.shape, data)
    assert torch.equal(tensor.read(slices), plain[slices])


@given(st.data())
def test_any_slice_of_a_stack_of_mxfp4_experts(data):
    blocks, scales, plain = random_mxfp4((3, 96, 10))
    stored = {"w_blocks": in_memory(blocks, "U8"), "w_scales": in_memory(scales, "U8")}
    (tensor,) = dequantized(stored, Quantization("mxfp4")).values()
    slices = slices_of(tensor.shape, data)
    assert tensor.shape == plain.shape
    assert torch.equal(tensor.read(slices), plain[slices])


def test_only_the_blocks_under_a_slice_are_read():
    (blocks, scales, _), sizes = random_mxfp4((3, 96, 10)), []

    def read(slices):
        sizes.append(blocks[slices].shape)
        return blocks[slices]

    stored = {"w_blocks": replace(in_memory(blocks, "U8"), read=read)}
    plain = dequantized(stored | {"w_scales": in_memory(scales, "U8")}, Quantization("mxfp4"))
    plain["w"].read((slice(1, 2), slice(40, 50), slice(0, 4)))
    assert sizes == [(1, 4, 1, 16)]


@pytest.mark.parametrize("family", FORMS)
def test_a_quantized_model_gives_the_logits_of_its_equal(folders, family):
    quantized, plain = folders[family]
    assert_same_logits(load(quantized), their_logits(plain))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("deepseek_v3", "tensor"), ("gpt_oss", "expert")])
def test_two_ranks_load_it_and_the_export_is_not_quantized(folders, tmp_path, family, layout):
    (quantized, plain), run, out = folders[family], tmp_path / "run", tmp_path / "out"
    flags = f"--{layout}-model-parallel-size 2 --sequence-parallel --seq-length 8 --save-interval 1"
    job = launch(PLAN, NULL, flags, "--pretrained-checkpoint", quantized, "--save", run, ranks=2)
    assert job.output.count("weights are dequantized") == 1
    export_huggingface(iteration(run, 1), out, print)
    assert "quantization_config" not in hf_config_of(out)
    torch.testing.assert_close(load_file(out / WEIGHTS), load_file(plain / WEIGHTS), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "error", "named"),
    [
        ({"quant_method": "awq"}, ConfigError, "quantization_config.quant_method = 'awq'"),
        ({"load_in_4bit": True}, ConfigError, "quantization_config = .*load_in_4bit"),
        (FP8 | {"weight_block_size": None}, ConfigError, "weight_block_size = None"),
        (FP8 | {"activation_scheme": "static"}, ConfigError, "activation_scheme = 'static'"),
        (FP8 | {"weight_block_size": [4, 4]}, CheckpointError, r"_scale_inv is F32 \[.* calls for"),
        (None, ConfigError, "has the type F8_E4M3"),
    ],
)
def test_other_quantizations_are_refused_by_name(folders, tmp_path, form, error, named):
    with pytest.raises(error, match=named):
        load(edited(folders["deepseek_v3"][0], tmp_path, quantization_config=form))


@pytest.mark.parametrize(("family", "suffix"), [("deepseek_v3", "_inv"), ("gpt_oss", "_scales")])
def test_missing_scales_are_named(folders, tmp_path, family, suffix):
    path = copied(folders[family][0], tmp_path) / WEIGHTS
    tensors = {key: values.clone() for key, values in load_file(path).items()}
    del tensors[key := min(key for key in tensors if key.endswith(suffix))]
    save_file(tensors, path)
    with pytest.raises(CheckpointError, match=f"there is no {key}"):
        load(path.parent)
