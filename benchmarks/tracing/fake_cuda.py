"""Import a source tree so that it takes its CUDA branches on `meta` tensors.

Fake `cuda` tensors cannot run backward without a driver, and `meta` tensors can. So the tree's
modules are rewritten as they are imported: the device type "cuda" becomes "meta", and `torch.cuda`
becomes a stand-in for one H100. torch itself sees plain `meta` tensors.
"""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

PACKAGE = "megatron_lite"
# With these out of reach, the counts are the same wherever they are taken.
OPTIONAL_LIBRARIES = ("transformer_engine", "apex", "amp_C", "fused_layer_norm_cuda", "flash_attn")

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",  # Inductor asks for this wherever torch was built without CUDA
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)


def install(tree: Path) -> None:
    """Make `import megatron_lite` load `tree` for the stand-in GPU. This lasts for the process."""
    assert PACKAGE not in sys.modules, "the package was imported before it could be rewritten"
    sys.meta_path.insert(0, _Finder(tree))
    sys.modules.update(dict.fromkeys(OPTIONAL_LIBRARIES))  # type: ignore[arg-type]
    vars(torch).update(fake_cuda=_cuda_module(), fake_cuda_generator=lambda *_, **__: _generator())
    mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor).start()
    mock.patch.object(torch.backends.cuda, "can_use_flash_attention", lambda params: True).start()
    # On `meta` these two would be taken apart into many operators, where CUDA has fused kernels.
    mock.patch.object(F, "scaled_dot_product_attention", _flash_attention).start()
    mock.patch.object(F, "rms_norm", _rms_norm).start()


class _Finder(MetaPathFinder):
    def __init__(self, tree: Path) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE:
            return None
        spec = PathFinder.find_spec(name, path or [str(self._tree)])
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        """Always from the source: rewritten code must never reach the bytecode cache."""
        module = _CudaToMeta().visit(ast.parse(self.get_data(self.path)))
        return compile(module, self.path, "exec", dont_inherit=True)


class _CudaToMeta(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        if node.value == "cuda":
            node.value = "meta"
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.Attribute:
        self.generic_visit(node)
        renames = {"is_cuda": "is_meta"}
        if isinstance(node.value, ast.Name) and node.value.id == "torch":
            renames = {"cuda": "fake_cuda", "Generator": "fake_cuda_generator"}
        node.attr = renames.get(node.attr, node.attr)
        return node


def _generator() -> torch.Generator:
    return torch.Generator()  # `meta` has none of its own, and accepts the CPU's


def _cuda_module() -> Any:
    cuda = mock.MagicMock(torch.cuda)  # whatever is not set below does nothing
    cuda.is_available.return_value = True
    cuda.device_count.return_value = 1
    cuda.current_device.return_value = 0
    cuda.get_device_name.return_value = H100.name
    cuda.get_device_capability.return_value = (H100.major, H100.minor)
    cuda.get_device_properties.return_value = H100
    cuda.memory_stats.return_value = {}
    cuda.Event = torch.cuda.Event
    cuda.default_generators = defaultdict(_generator)
    return cuda


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    out: Tensor = flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    return out


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    if torch.compiler.is_compiling():  # Inductor takes it apart on CUDA too
        return torch.rms_norm(x, shape, weight, eps)
    out: Tensor = _fused_rms_norm(x, weight)[0]
    return out


@torch.library.custom_op("fake_cuda::rms_norm", mutates_args=())
def _fused_rms_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("fake_cuda::rms_norm_backward", mutates_args=())
def _fused_rms_norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), torch.empty_like(weight)


def _save_for_backward(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], output[1], inputs[1])


for _operator in (_fused_rms_norm, _fused_rms_norm_backward):
    _operator.register_fake(_operator._init_fn)
_fused_rms_norm.register_autograd(
    lambda ctx, grad, _: _fused_rms_norm_backward(grad, *ctx.saved_tensors),
    setup_context=_save_for_backward,
)
