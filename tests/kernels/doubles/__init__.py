"""Stand-ins for Transformer Engine, apex and the GPU's attention kernels, in plain torch.

They take only the arguments that `test_signatures.py` finds in the real library, and enforce the
rules that its source does. Each library has a module here, and `install` puts them in its place.
"""

import importlib.machinery
import json
import os
import sys
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import pytest
import torch

from megatron_lite import cli
from megatron_lite.kernels import choose, libraries
from megatron_lite.kernels.attention import te as te_attention
from tests.kernels.doubles import apex, flash_attention, transformer_engine
from tests.kernels.doubles.shared import State, state
from tests.kernels.doubles.torch_cuda import register_cpu_kernels


def _members(module, names):
    return {name: getattr(module, name) for name in names.split()}


# Each library's modules, with the double behind each name that we use.
TRANSFORMER_ENGINE = {
    "transformer_engine.pytorch": _members(
        transformer_engine,
        """Linear GroupedLinear LayerNorm RMSNorm DotProductAttention autocast checkpoint
        is_fp8_available is_mxfp8_available is_fp8_block_scaling_available""",
    ),
    "transformer_engine.pytorch.optimizers": _members(apex, "multi_tensor_adam"),
    "transformer_engine.common.recipe": _members(
        transformer_engine,
        "Format DelayedScaling Float8CurrentScaling Float8BlockScaling MXFP8BlockScaling",
    ),
}
APEX = {
    "amp_C": _members(apex, "multi_tensor_adam"),
    "fused_layer_norm_cuda": {},
    "apex.normalization.fused_layer_norm": _members(
        apex, "fused_layer_norm_affine fused_rms_norm_affine"
    ),
}
FLASH_ATTENTION_3 = {"flash_attn_interface": _members(flash_attention, "flash_attn_varlen_func")}
FLASH_ATTENTION_4 = {
    "flash_attn.cute.interface": {
        "flash_attn_varlen_func": flash_attention.flash_attn_4_varlen_func
    }
}


def install(monkeypatch, *wanted):
    """Make these libraries importable and the others not, and let the CPU pass for a GPU."""
    monkeypatch.setattr(libraries, "runs_nvidia_kernels", lambda device: True)
    monkeypatch.setattr(choose, "runs_triton", lambda device: False)
    for name, value in vars(State()).items():
        monkeypatch.setattr(state, name, value)
    for backend in ("FLASH", "FUSED", "UNFUSED"):
        monkeypatch.setenv(f"NVTE_{backend}_ATTN", "1")
    for library in (TRANSFORMER_ENGINE, APEX, FLASH_ATTENTION_3, FLASH_ATTENTION_4):
        for name, members in library.items():
            module = None
            if library in wanted:
                module = ModuleType(name)
                module.__spec__ = importlib.machinery.ModuleSpec(name, None)
                vars(module).update(members)
            monkeypatch.setitem(sys.modules, name, module)


def install_gpu_attention(monkeypatch, capability=(9, 0), flash=True, cudnn=True):
    """After `install`: give the device torch's flash and cuDNN attention."""
    register_cpu_kernels()
    monkeypatch.setattr(libraries, "compute_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda params: flash)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda params: cudnn)


def install_flex_attention(monkeypatch):
    """torch's real flex attention, traced but not fused, which needs no GPU for its backward."""
    from megatron_lite.kernels.attention import flex as flex_attention

    monkeypatch.setattr(flex_attention.flex, "_validate_device", lambda *qkv: None)
    monkeypatch.setattr(flex_attention, "COMPILER_BACKEND", "aot_eager")
    monkeypatch.setattr(flex_attention, "_compiled", cache(flex_attention._compiled.__wrapped__))


@dataclass(frozen=True)
class With:
    """A `main` for `launch` that installs these libraries' doubles, and prints what they saw."""

    libraries: list

    def __call__(self, argv):
        install(pytest.MonkeyPatch(), *self.libraries)
        # The double does take float32, in which it can be held closely to `local`.
        te_attention.ATTENTION_DTYPES += ("float32",)
        code = cli.main(argv)
        seen = state.seen | {f"{count} {what}" for what, count in state.counts.items()}
        os.write(1, f"\nseen: {json.dumps(sorted(seen))}\n".encode())
        return code
