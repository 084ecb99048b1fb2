"""The counter of kernels and bytes, on cases that can be counted by hand."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import kernel_counts
from benchmarks.contenders import TINY, TINY_MOE
from benchmarks.kernel_counts import ATTENTION, ELEMENTWISE, LOSS, OPTIMIZER, PRODUCTS, Case
from benchmarks.tracing import Kernel
from benchmarks.tracing.tracer import tracing
from benchmarks.tracing.triton_kernels import tracing_triton
from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.adam import FlatBuffers
from megatron_lite.kernels.fused import Residual, VocabShard
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.kernels.norm import LocalNorm
from tests.support import LLAMA, ROOT

ROWS, COLUMNS = 4096, 512
PASS = ROWS * COLUMNS * 2  # the bytes of one read or write of a bf16 matrix


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape or (ROWS, COLUMNS), dtype=dtype, device="meta", requires_grad=grad)


def moved(tracer):
    return [kernel.bytes for kernel in tracer.kernels]


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda x: x.T[:5].unsqueeze(0).detach(), []),
        (torch.empty_like, []),
        (lambda x: torch.ones(5) + 1, []),  # on the host
        (lambda x: x + meta(), [3 * PASS]),
        (lambda x: x.add_(meta()), [3 * PASS]),
        (lambda x: x + meta(COLUMNS).expand_as(x), [2 * PASS + 2 * COLUMNS]),
        (lambda x: x[: ROWS // 2].zero_(), [PASS // 2]),
        (lambda x: x.copy_(meta(dtype=torch.float32)), [3 * PASS]),
        (lambda x: x.T.reshape(-1), [2 * PASS]),
        (lambda x: torch.native_dropout(x, 0.1, True), [2.5 * PASS]),
        (lambda x: x.index_select(0, meta(3, dtype=torch.int64)), [3 * 8 + 2 * 3 * 2 * COLUMNS]),
        (lambda x: torch.mm(x, meta(COLUMNS, COLUMNS), out=meta()), [2 * PASS + 2 * COLUMNS**2]),
        (lambda x: x.addmm_(meta(), meta(COLUMNS, COLUMNS)), [3 * PASS + 2 * COLUMNS**2]),
        (lambda x: x.addmm_(meta(), meta(COLUMNS, COLUMNS), beta=0), [2 * PASS + 2 * COLUMNS**2]),
    ],
)
def test_an_eager_operator_moves_what_it_touches(operation, expected):
    with tracing() as tracer:
        operation(meta())
    assert moved(tracer) == expected


def test_our_triton_kernels_move_all_that_they_touch():
    pytest.importorskip("triton")
    from megatron_lite.kernels.triton.adam import BLOCK, TritonAdam
    from megatron_lite.kernels.triton.ops import TritonOps

    ops, gain = TritonOps(LLAMA, ["add-norm", "cross-entropy"]), torch.nn.Parameter(meta(COLUMNS))
    attach_main_grad(gain, meta(COLUMNS, dtype=torch.float32))
    x, norm = Residual(meta(grad=True), LinearOutput(meta(grad=True))), LocalNorm(gain, None, LLAMA)
    state, labels = meta(8 * BLOCK, dtype=torch.float32), meta(ROWS, dtype=torch.int64)
    buffers = FlatBuffers(state, state, [state, state], meta(8 * BLOCK), [slice(0, 3 * BLOCK)])
    adam = TritonAdam(OptimizerConfig(), [buffers])
    with tracing() as tracer, tracing_triton(tracer):
        torch.autograd.grad(ops.add_norm(x, norm), [x.stream, x.update.values], [meta(), meta()])
        ops.cross_entropy_(meta(), labels, meta(ROWS, dtype=torch.float32), VocabShard(0, 500), 1.0)
        adam(step=1, lr=0.1, weight_decay=0.1, grad_factor=1.0)

    norm_pass = 4 * PASS + 2 * COLUMNS + 4 * ROWS  # with the gain, and each row's scale
    partial_sums = 4 * 132 * COLUMNS * 4  # a row of fp32 from each resident program
    assert moved(tracer) == [
        norm_pass,
        norm_pass + partial_sums,
        partial_sums + 2 * 4 * COLUMNS,
        3 * PASS + (8 + 4) * ROWS,
        3 * BLOCK * (4 * 2 * 4 + 2) + 3 * 16,
    ]


def test_kernels_are_sorted_into_parts_by_their_place_in_the_step():
    step = [
        Kernel("zero_", 1),
        Kernel("index_select", 2, reads_ids=True),
        Kernel("mm", 4, sizes=(8,)),
        Kernel("_flash_attention_forward", 8),
        Kernel("mm", 16, sizes=(8, 1000)),
        Kernel("softmax", 32),
        Kernel("addmm", 64, sizes=(8, 1000)),
        Kernel("add", 128, in_backward=True),
        Kernel("adam", 256),
    ]
    counts = kernel_counts.count(step, vocabulary=1000)
    totals = [counts.total([part]) for part in (PRODUCTS, ATTENTION, ELEMENTWISE, LOSS, OPTIMIZER)]
    assert totals == [(3, 84), (1, 8), (2, 130), (1, 32), (2, 257)]


def test_a_baseline_that_is_no_checkout_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        kernel_counts.main(["--baseline", str(tmp_path)])
    assert "has no megatron_lite" in capsys.readouterr().err


@pytest.mark.slow
def test_a_compiled_chain_is_one_kernel_each_way_at_any_length():
    with tracing() as tracer:
        chain = torch.compile(lambda x: F.gelu(x * 2 + 1).square(), dynamic=True)
        for rows in (ROWS, 3 * ROWS):
            x = meta(rows, COLUMNS, grad=True)
            torch.autograd.grad(chain(x), x, meta(rows, COLUMNS))
    assert moved(tracer) == [2 * PASS, 3 * PASS, 6 * PASS, 9 * PASS]
    assert [kernel.in_backward for kernel in tracer.kernels] == [False, True] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "passes"), [(512, 2), (65536, 3)])
def test_a_compiled_reduction_reads_a_row_again_unless_it_fits_in_registers(columns, passes):
    with tracing() as tracer:
        torch.compile(lambda x: x / x.sum(-1, keepdim=True), dynamic=False)(meta(ROWS, columns))
    assert moved(tracer) == [passes * ROWS * columns * 2]


@pytest.mark.slow
def test_a_product_in_a_compiled_function_is_still_a_product():
    with tracing() as tracer:
        torch.compile(lambda x, w: (x @ w).relu())(meta(), meta(COLUMNS, COLUMNS))
    counted = {kernel.name: kernel.bytes for kernel in tracer.kernels}
    assert counted == {"mm": 2 * PASS + 2 * COLUMNS**2, "triton_fused_relu": 2 * PASS}


EXTRA_PASS = """
import torch

def one_more_pass_on_cuda(module, inputs, output):
    if type(module).__name__ == "MLP" and inputs[0].is_cuda and torch.cuda.is_available():
        torch.empty(1000, device="cuda").zero_()

torch.nn.modules.module.register_module_forward_hook(one_more_pass_on_cuda)
"""


@pytest.mark.slow
def test_a_layer_has_its_known_products_and_another_tree_is_counted_from_its_own_source(tmp_path):
    package = shutil.copytree(ROOT / "megatron_lite", tmp_path / "megatron_lite")
    with (package / "__init__.py").open("a") as file:
        file.write(EXTRA_PASS)
    (ours,), (other,) = (kernel_counts.measure(tree, [Case(TINY)]) for tree in (ROOT, tmp_path))

    tokens, hidden, keys = TINY.tokens, TINY.hidden, TINY.hidden // TINY.heads * TINY.groups
    widths = [hidden + 2 * keys, hidden, 2 * TINY.ffn, TINY.ffn]  # each matrix is width x hidden
    # Three products each. The weight is read twice in bf16, and its fp32 gradient is rewritten.
    expected = sum(3 * 2 * tokens * (n + hidden) + (2 * 2 + 2 * 4) * n * hidden for n in widths)
    assert ours["layer"].total([PRODUCTS]) == (12, expected)
    assert ours["layer"].total([ATTENTION])[0] == 2
    assert not any(name in ("clone", "sum") for _, name in ours["layer"].launches)  # GQA stays GQA
    assert ours["layer"].total([LOSS, OPTIMIZER]) == (0, 0)
    assert all(ours["step"].total([part])[1] for part in (LOSS, OPTIMIZER))

    for scope, layers in (("layer", 1), ("step", TINY.layers)):
        launches, total = ours[scope].total([ELEMENTWISE])
        assert other[scope].total([ELEMENTWISE]) == (launches + layers, total + 4000 * layers)


@pytest.mark.slow
def test_a_sparse_layer_launches_the_same_kernels_for_any_number_of_experts():
    cases = [Case(replace(TINY_MOE, experts=experts)) for experts in (4, 24)]
    few, many = (counts["layer"] for counts in kernel_counts.measure(ROOT, cases))
    assert few.launches == many.launches and few.launches[PRODUCTS, "_grouped_mm"] == 6

    # A pass over the tokens, and one over the experts' rows. Indices and weights come on top.
    tokens = TINY_MOE.tokens * TINY_MOE.hidden * 2
    rows, choices = tokens * TINY_MOE.topk, TINY_MOE.tokens * TINY_MOE.topk
    assert few.bytes[ELEMENTWISE, "sum_rows"] == 2 * (rows + tokens + 8 * choices) + 4 * choices
    assert few.bytes[ELEMENTWISE, "sum_rows_backward"] == 3 * rows + (8 + 4 + 4) * choices
