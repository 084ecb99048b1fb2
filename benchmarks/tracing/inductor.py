"""The kernels that Inductor makes of a graph for an H100, read from the Triton that it generates.

Generating the source needs neither a GPU nor Triton. A kernel is charged for each of its passes:
a reduction that loads a tensor in three loops reads it three times.
"""

from __future__ import annotations

import ast
import copy
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.codegen.common import WorkspaceArg
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.utils import get_fused_kernel_name
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.fx.node import map_aggregate, map_arg

from benchmarks.tracing.fake_cuda import H100
from benchmarks.tracing.operators import tensors_in

CUDA = torch.device("cuda", 0)
ACCESS = re.compile(r"tl\.(load|store|atomic_add)\((\w+)")


def compiled_kernels(graph: GraphModule, inference: bool) -> list[tuple[str, sympy.Expr]]:
    """The name and the bytes of each kernel. Bytes are in terms of the graph's dynamic sizes."""
    kernels: list[tuple[str, sympy.Expr]] = []

    def define_kernel(_: Any, source: str, nodes: Any, kernel: Any) -> str:
        name = f"triton_{get_fused_kernel_name(nodes, 'original_aten')}"
        kernels.append((name, _bytes_moved(source, kernel)))
        # Partial sums over the rows, which one more small kernel adds up.
        kernels.extend((f"{name} (sum)", _size(w)) for w in kernel.args.workspace_args)
        return name

    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    fake_mode = detect_fake_mode(values)
    assert fake_mode is not None
    graph = _on_cuda(graph)
    with (
        _an_h100(),
        config.patch(joint_graph_constant_folding=False),  # which makes real CUDA tensors
        mock.patch.object(TritonScheduling, "define_kernel", define_kernel),
        fake_mode,
        V.set_fake_mode(fake_mode),
        DebugContext(),
        torch.no_grad(),
    ):
        inputs: list[Any] = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
            if isinstance(x, Tensor) and x.is_meta
            else x
            for x in values
        ]
        compile_fx.fake_tensor_prop(graph, inputs)
        graph = compile_fx._recursive_joint_graph_passes(graph)
        view_to_reshape(graph)
        post_grad_passes(graph, inference)
        lowering = GraphLowering(graph, inputs, fake_mode.shape_env, is_inference=inference)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            lowering.scheduler.codegen()
            return kernels + list(_library_calls(lowering))


def _on_cuda(graph: GraphModule) -> GraphModule:
    def moved(value: Any) -> Any:
        return CUDA if isinstance(value, torch.device) and value.type == "meta" else value

    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    for node in graph.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
    graph.recompile()
    return graph


@contextmanager
def _an_h100() -> Iterator[None]:
    properties = DeviceProperties(
        type="cuda",
        index=0,
        multi_processor_count=H100.multi_processor_count,
        cc=10 * H100.major + H100.minor,
        major=H100.major,
        regs_per_multiprocessor=H100.regs_per_multiprocessor,
        max_threads_per_multi_processor=H100.max_threads_per_multi_processor,
        warp_size=H100.warp_size,
    )
    answers = {
        "torch._inductor.runtime.hints.DeviceProperties.create": properties,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.current_device": 0,
    }
    with ExitStack() as stack:
        for function, answer in answers.items():
            stack.enter_context(mock.patch(function, return_value=answer))
        yield


def _bytes_moved(source: str, kernel: Any) -> sympy.Expr:
    """Over each pass and each pointer: the elements accessed, up to the size of the buffer."""
    elements = sympy.prod(kernel.numels.values())
    parameters, names, arguments, _ = kernel.args.python_argdefs()
    buffers = {p.name: pair for p, *pair in zip(parameters, names, arguments, strict=True)}
    total = sympy.Integer(0)
    for (_, _, pointer), count in _accesses(source).items():
        name, argument = buffers[pointer]
        if isinstance(argument, WorkspaceArg):
            total += _size(argument)
        else:
            accessed = sympy.Min(count * elements, V.graph.get_numel(name))
            total += accessed * V.graph.get_dtype(name).itemsize
    return total


def _accesses(source: str) -> Counter[tuple[int, str, str]]:
    """The loads and stores of a Triton kernel, by loop (0 outside any), direction and pointer."""
    definition = source[source.rindex("\ndef ") :]
    function = ast.parse("def kernel" + definition[definition.index("(") :]).body[0]
    assert isinstance(function, ast.FunctionDef)
    return Counter(
        (statement.lineno if isinstance(statement, ast.For) else 0, direction, pointer)
        for statement in function.body
        for direction, pointer in ACCESS.findall(ast.unparse(statement))
    )


def _size(workspace: WorkspaceArg) -> sympy.Expr:
    return workspace.count * workspace.dtype.itemsize


def _library_calls(lowering: GraphLowering) -> Iterator[tuple[str, sympy.Expr]]:
    """What Inductor leaves to torch's own kernels, such as products and drawing random seeds."""
    for node in lowering.scheduler.nodes:
        if isinstance(node, scheduler.ExternKernelSchedulerNode):
            call = node.node
            if isinstance(call, ir.ExternKernel) and not isinstance(call, ir.MultiOutput):
                site = call.fx_node
                operands = map_arg((site, site.args, site.kwargs), lambda n: n.meta.get("val"))
                moved = sum(x.numel() * x.itemsize for x in tensors_in(operands))
                yield str(site.target).split(".")[1], sympy.sympify(moved)
