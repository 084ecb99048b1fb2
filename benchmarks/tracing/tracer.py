"""A dispatch mode that lists the kernels which a program on `meta` tensors would launch on CUDA."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks.tracing import Kernel
from benchmarks.tracing.inductor import compiled_kernels
from benchmarks.tracing.operators import launches, tensors_in

aten = torch.ops.aten


class Tracer(TorchDispatchMode):
    """Use it through `tracing()`. Every source of kernels reports them to `record`."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self._host_values = WeakIdKeyDictionary()

    def record(self, name: str, moved: int, inputs: Any) -> None:
        """Add one launch that moves `moved` bytes. `inputs` is any structure of its operands."""
        tensors = tensors_in(inputs)
        self.kernels.append(
            Kernel(
                name,
                moved,
                sizes=tuple(sorted({size for tensor in tensors for size in tensor.shape})),
                reads_ids=any(tensor.is_meta and tensor.dtype == torch.int64 for tensor in tensors),
                in_backward=torch._C._current_graph_task_id() != -1,
            )
        )

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would not compile under this mode

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result: Any
        if _reads_to_host(operator, args, kwargs):
            return self._on_host(operator, args, kwargs)
        if operator is aten.addmm.dtype_out or operator.overloadpacket is aten._fused_adamw_:
            result = kwargs.get("out")  # in place, and with no `meta` kernel to check the shapes
        elif operator is aten.normal_.default:
            result = args[0]  # its `meta` kernel is slow, and initialisation calls it very often
        else:
            result = operator(*args, **kwargs)
        if operator is aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self._host_values[result] = args[0].to(result.dtype)
            return result
        if operator is aten.cat.default and any(x in self._host_values for x in args[0]):
            self._host_values[result] = self._on_host(operator, args, kwargs)
        for name, moved in launches(operator, args, kwargs, result):
            self.record(name, moved, (args, kwargs))
        return result

    def _on_host(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Answer a read of the device, which has no values.

        What the host copied there (the step's token counts) is given back. Any other number reads
        as zero, and any comparison as true: the loss is finite, the gradient is not clipped, and
        start-up trials pass.
        """

        def value(tensor: Tensor) -> Any:
            unknown = torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)
            return self._host_values.get(tensor, unknown) if tensor.is_meta else tensor

        return operator(*tree_map_only(Tensor, value, args), **kwargs)

    def compile_graph(
        self, graph: GraphModule, _: Sequence[Any], inference: bool = False
    ) -> Callable[[list[Any]], Any]:
        """Stand in for Inductor: the result gives outputs of the right shape, and records."""
        with _disable_current_modes():
            kernels = compiled_kernels(graph, inference)
        values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]

        def run(inputs: list[Any]) -> Any:
            pairs = zip(values, inputs, strict=True)
            sizes = {s.node.expr: size for s, size in pairs if isinstance(s, torch.SymInt)}
            for name, moved in kernels:
                self.record(name, int(moved.subs(sizes)), inputs)
            with _disable_current_modes():
                return graph.forward(*inputs)

        vars(run)["_boxed_call"] = True  # tells AOTAutograd to pass the inputs as one list
        return run


@contextmanager
def tracing() -> Iterator[Tracer]:
    """Trace eager operators, and every function that is given to `torch.compile` in the block."""
    tracer, real_compile = Tracer(), torch.compile
    backend = aot_autograd(
        fw_compiler=tracer.compile_graph,
        inference_compiler=partial(tracer.compile_graph, inference=True),
        decompositions=select_decomp_table(),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )

    def traced_compile(function: Any = None, **settings: Any) -> Any:
        options = settings.pop("options", None) or {}

        def with_options(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            with torch._inductor.config.patch(options):
                return backend(graph, inputs)

        settings["backend"] = with_options
        return real_compile(function, **settings)

    with (
        mock.patch.object(torch, "compile", traced_compile),
        # So that a backward graph is lowered under its function's options too.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        tracer,
    ):
        yield tracer


def _reads_to_host(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    if operator is aten._to_copy.default:
        return bool(args[0].is_meta and kwargs.get("device") == torch.device("cpu"))
    return operator in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
