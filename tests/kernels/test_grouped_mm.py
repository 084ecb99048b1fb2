"""When the experts run on `grouped_mm`, and what the host does in a step when they do."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_lite
from megatron_lite.config import Fp8Config, KernelConfig, RouterConfig
from megatron_lite.data.batch import MicroBatch, Sample
from megatron_lite.kernels import choose, libraries
from megatron_lite.kernels.grouped_mm_trial import find_grouped_mm_problem
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.pipeline.executor import run_pipeline
from tests.kernels import doubles
from tests.kernels.unconnected import Unconnected
from tests.support import DEEPSEEK, SPARSE, SPARSE_GPT, tiny_config

CPU, META = torch.device("cpu"), torch.device("meta")
LOOP = "experts: a loop; grouped_mm is not used, because "
aten = torch.ops.aten


def job(model=SPARSE, dtype="bfloat16", fp8=None, **layout):
    return replace(tiny_config(model, **layout), kernels=KernelConfig(dtype, fp8=fp8))


def on_a_gpu(monkeypatch, *installed, capability=(9, 0)):
    doubles.install(monkeypatch, *installed)
    monkeypatch.setattr(libraries, "compute_capability", lambda device: capability)


def experts_of(config, *others):
    """What the start-up line says of the experts, and the kind of layer that they get."""
    kernels = choose.choose_kernels(config, CPU, None, lambda own: [own, *others])
    said = kernels.description[kernels.description.index("experts: ") :].partition("; attention")[0]
    return said, type(kernels.grouped_linear(2, 32, 32, config.model.mlp_bias)).__name__


@pytest.mark.parametrize(
    ("config", "capability", "reason"),
    [
        (job(), (8, 9), "it needs compute capability 9.0"),
        (job(dtype="float16"), (9, 0), "it needs --bf16"),
        (job(replace(SPARSE, hidden_size=36)), (9, 0), "--hidden-size is not a multiple of 8"),
        (job(dp=2, etp=2), (9, 0), "--moe-ffn-hidden-size is not a multiple of 16"),
        (job(replace(SPARSE, num_experts=1024)), (10, 0), "a rank has more than 1023 experts"),
    ],
)
def test_where_the_kernel_cannot_run_the_loop_does_and_says_why(
    monkeypatch, config, capability, reason
):
    on_a_gpu(monkeypatch, capability=capability)
    assert experts_of(config) == (LOOP + reason, "LocalGroupedLinear")


def test_it_is_used_if_it_passes_its_trial_on_every_rank(monkeypatch):
    on_a_gpu(monkeypatch)
    assert experts_of(job(), {}) == ("experts: grouped_mm", "GroupedMMLinear")
    assert experts_of(job(), {"grouped_mm": "X"}) == (LOOP + "on rank 1 X", "LocalGroupedLinear")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (job(), ("experts: grouped_mm", "GroupedMMLinear")),
        (job(dp=2, ep=2), ("experts: te.GroupedLinear", "TEGroupedLinear")),
        (job(SPARSE_GPT, dp=2, ep=2), ("experts: grouped_mm", "GroupedMMLinear")),
        (job(dtype="float16"), ("experts: te.GroupedLinear", "TEGroupedLinear")),
        (job(SPARSE_GPT, fp8=Fp8Config()), ("experts: te.GroupedLinear", "TEFp8GroupedLinear")),
    ],
)
def test_transformer_engine_runs_them_unless_it_would_add_a_read_or_has_biases(
    monkeypatch, config, expected
):
    on_a_gpu(monkeypatch, doubles.TRANSFORMER_ENGINE)
    assert experts_of(config) == expected


@pytest.mark.parametrize("product", range(3), ids=["output", "dgrad", "wgrad"])
def test_the_trial_finds_a_fault_in_each_product(monkeypatch, product):
    on_a_gpu(monkeypatch)
    real, factors = F.grouped_mm, iter(1 - 0.05 * np.eye(3)[product])
    monkeypatch.setattr(F, "grouped_mm", lambda *args, offs: real(*args, offs=offs) * next(factors))
    assert "its trial differed from a loop" in find_grouped_mm_problem(job(), CPU)
    assert find_grouped_mm_problem(job(), CPU).startswith("its trial raised StopIteration")


def test_the_calls_keep_the_rules_of_the_cuda_kernel(monkeypatch):
    """Its rules for strides are the CPU's too, and torch checks those itself."""
    on_a_gpu(monkeypatch)
    real, sizes_seen = F.grouped_mm, set()

    def as_on_cuda(a, b, *, offs):
        sizes = offs.diff(prepend=offs.new_zeros(1))
        sizes_seen.update(sizes.tolist())
        assert a.dtype == b.dtype == torch.bfloat16 and a.data_ptr() % 16 == b.data_ptr() % 16 == 0
        # Only along an outer dimension may a group be empty, or end off a multiple of 16 bytes.
        assert a.stride(0 if b.ndim == 2 else 1) == 1 and (b.ndim == 3 or b.stride(1) == 1)
        out = real(a, b, offs=offs)
        return out.masked_fill_((sizes == 0)[:, None, None], torch.nan) if b.ndim == 2 else out

    monkeypatch.setattr(F, "grouped_mm", as_on_cuda)
    assert find_grouped_mm_problem(job(), CPU) is None and sizes_seen >= {0, 1}


class HostWork(TorchDispatchMode):
    """Counts reads of the device, grouped products, and the lines that the package runs.

    `meta` tensors have no values, so only a copy to the host can be answered. Any other read, and
    any operator whose output's size depends on values, raises an error.
    """

    reads = products = lines = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
            self.reads += 1
            return self.split_sizes(args[0].shape)
        self.products += operator is aten._grouped_mm.default
        return operator(*args, **(kwargs or {}))

    def trace(self, frame, event, argument):
        self.lines += event == "line"
        return (
            self.trace if frame.f_code.co_filename.startswith(megatron_lite.__path__[0]) else None
        )


def host_work(monkeypatch, config, lengths):
    """That of a step and an evaluation of one microbatch, after a first step."""
    on_a_gpu(monkeypatch)
    monkeypatch.setattr(choose, "find_grouped_mm_problem", lambda config, device: None)
    layout, model = config.layout, config.model
    groups = {name: Unconnected(name, tuple(range(layout.dp))) for name in ("ep", "dp_cp")}
    parallel = ParallelContext(META, **groups)
    gpt = GPTModel(config, parallel, choose.choose_kernels(config, META, None))
    ParamStore(gpt.blocks, layout, parallel)
    batch = MicroBatch.pack([Sample.whole(np.arange(n), np.arange(n)) for n in lengths], multiple=4)

    def split_sizes(shape):
        """Each rank sends all of its rows to every rank's first expert, in equal parts."""
        sizes = torch.zeros(shape, dtype=torch.int64)
        sizes[..., 0] = sum(lengths) * model.moe_router_topk * layout.expert_tp // layout.dp
        return sizes

    tracer = sys.gettrace()
    for _ in range(2):
        steps = [ForwardStep(gpt, [batch], iteration=iteration) for iteration in (None, 1)]
        work = HostWork()
        work.split_sizes = split_sizes
        for step in steps:
            gpt.train(not step.forward_only)
            sys.settrace(work.trace)
            try:
                with work:
                    run_pipeline(step, parallel.pp, layout)
            finally:
                sys.settrace(tracer)
    return work


BALANCED = RouterConfig(
    moe_router_load_balancing_type=("aux_loss", "seq_aux_loss", "global_aux_loss"),
    moe_aux_loss_coeff=(0.1, 0.1, 0.1),
    moe_z_loss_coeff=0.1,
    moe_input_jitter_eps=0.1,
    moe_expert_capacity_factor=1.0,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout", "lengths", "reads"),
    [
        pytest.param(DEEPSEEK, {}, (5, 9), 0, id="alone"),
        pytest.param(SPARSE_GPT, {}, (8,), 0, id="biases"),
        pytest.param(SPARSE, {}, (), 0, id="no tokens"),
        pytest.param(DEEPSEEK, {"dp": 2, "ep": 2}, (5, 9), 1, id="EP"),
        pytest.param(SPARSE, {"dp": 4, "ep": 2, "etp": 2}, (8,), 1, id="EP and ETP"),
    ],
)
def test_a_sparse_layer_reads_the_device_only_under_ep_and_never_loops_over_experts(
    monkeypatch, model, layout, lengths, reads
):
    def work_with(experts):
        sizes = {"num_experts": experts, "moe_ffn_hidden_size": 32, "moe_layer_freq": (0, 1)}
        config = replace(job(replace(model, **sizes), **layout), router=BALANCED)
        training = replace(config.training, freeze=("*.experts.1.*",) * (model is DEEPSEEK))
        return host_work(monkeypatch, replace(config, training=training), lengths)

    few, many = work_with(8), work_with(16)
    assert few.reads == many.reads == 2 * reads  # in training, and in evaluation
    assert few.products == many.products == (2 + 6) * bool(lengths)
    assert few.lines == many.lines > 0
