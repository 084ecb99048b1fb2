"""Choosing a run's kernels, and describing the choice for the start-up line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch.distributed import ProcessGroup

from megatron_lite.config import Config, KernelConfig, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels import libraries
from megatron_lite.kernels.adam import choose_library_adam
from megatron_lite.kernels.apex import ApexKernels, load_apex_norms
from megatron_lite.kernels.attention.choose import attention_kinds, choose_local_attention
from megatron_lite.kernels.attention.te import choose_te_attention
from megatron_lite.kernels.compiled import check_compiler, compile_over_tokens
from megatron_lite.kernels.fused import Compiler, FusedOps
from megatron_lite.kernels.grouped_mm_trial import find_grouped_mm_problem
from megatron_lite.kernels.interface import Kernels
from megatron_lite.kernels.libraries import Unavailable, try_import
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.kernels.transformer_engine import (
    TransformerEngineKernels,
    load_transformer_engine,
)

Problems = dict[str, str]
"""For each kernel that cannot be used, the reason."""

TRITON_KERNELS = ("add-norm", "activation", "qkv", "cross-entropy", "Adam", "moe")


def choose_kernels(
    config: Config,
    device: torch.device,
    amax_group: ProcessGroup | None,
    all_gather_object: Callable[[Problems], Sequence[Problems]] = lambda own: [own],
) -> Kernels:
    """Transformer Engine where it can run, and otherwise the local kernels, which lack FP8.

    Every rank of a job must call this, with an `all_gather_object` over all of them.
    """
    settings, dtype = config.kernels, getattr(torch, config.kernels.dtype)
    te = _transformer_engine(settings, device)
    if settings.fp8 and isinstance(te, Unavailable):
        raise ConfigError(
            f"--fp8-format {settings.fp8.format} needs Transformer Engine, but {te.reason}. Run "
            "where it works, or leave the --fp8 flags out."
        )

    if settings.disable_bf16_reduced_precision_matmul:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    kernels: LocalKernels
    te_attention = {}
    if not isinstance(te, Unavailable):
        for spec in attention_kinds(config):
            te_attention[spec] = choose_te_attention(te, config, spec, device)
        kernels = TransformerEngineKernels(te, config, device, amax_group, te_attention)
    elif dtype != torch.float64 and not isinstance(norms := load_apex_norms(device), Unavailable):
        kernels = ApexKernels(norms, config.model, dtype, device)
    else:
        kernels = LocalKernels(config.model, dtype, device)
    compiler, notices = choose_compiler(settings, device)
    if compiler is compile_over_tokens:
        kernels.ops = FusedOps(config.model, compiler)
        kernels.description += ", torch.compile"
    kernels.adam = choose_library_adam(dtype, device)
    if runs_triton(device) and dtype != torch.float64:
        notices += _use_triton(kernels, compiler, all_gather_object(_try_triton(config, device)))
    if config.model.num_experts and libraries.runs_nvidia_kernels(device):
        problem = find_grouped_mm_problem(config, device)
        ranks = all_gather_object({"grouped_mm": problem} if problem else {})
        why = _first_problem("grouped_mm", ranks)
        kernels.has_grouped_mm = why is None
        notices += [kernels.describe_experts(why)]
    kernels.attention_backends, clauses = choose_local_attention(config, device, te_attention)
    kernels.description += "".join(f"; {notice}" for notice in (*notices, *clauses))
    # A user who asked for Transformer Engine, or installed it, is told why it is not used.
    if isinstance(te, Unavailable) and (
        settings.transformer_impl == "transformer_engine" or te.broken
    ):
        kernels.description += f"; Transformer Engine is not used, because {te.reason}"
    return kernels


def _transformer_engine(settings: KernelConfig, device: torch.device) -> ModuleType | Unavailable:
    if settings.transformer_impl == "local":
        return Unavailable("--transformer-impl local was given")
    if settings.dtype == "float64":
        return Unavailable("it has no float64 kernels")
    return load_transformer_engine(device)


def choose_compiler(settings: KernelConfig, device: torch.device) -> tuple[Compiler, list[str]]:
    # The compiler picks kernels by timing them, so two runs could add up in different orders.
    if device.type != "cuda" or settings.dtype == "float64" or settings.deterministic_mode:
        return lambda function: function, []
    if problem := check_compiler(device):
        return lambda function: function, [f"torch.compile is not used, because {problem.reason}"]
    return compile_over_tokens, []


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _triton_kernels(model: ModelConfig) -> list[str]:
    return [name for name in TRITON_KERNELS if name != "moe" or model.num_experts]


def _try_triton(config: Config, device: torch.device) -> Problems:
    wanted = _triton_kernels(config.model)
    for name in ("triton", "megatron_lite.kernels.triton.trials"):
        if isinstance(module := try_import(name), Unavailable):
            return dict.fromkeys(wanted, module.reason)
    from megatron_lite.kernels.triton.trials import find_problem

    problems = {name: find_problem(name, config, device) for name in wanted}
    return {name: problem for name, problem in problems.items() if problem}


def _use_triton(kernels: LocalKernels, compiler: Compiler, ranks: Sequence[Problems]) -> list[str]:
    """Switch to the Triton kernels that passed their trial on every rank. Returns the notices.

    A rank that fell back alone would draw other dropout masks than the ranks that hold the same
    tokens, and would round its updates differently from its replicas.
    """
    passed, failed = [], defaultdict(list)
    for name in _triton_kernels(kernels.model):
        if why := _first_problem(name, ranks):
            failed[why].append(name)
        else:
            passed.append(name)
    if passed:
        from megatron_lite.kernels.triton.adam import TritonAdam
        from megatron_lite.kernels.triton.ops import TritonOps

        kernels.ops = TritonOps(kernels.model, passed, compiler)
        kernels.adam = TritonAdam if "Adam" in passed else kernels.adam
        kernels.description += ", Triton"
    return [f"Triton is not used for {', '.join(names)}, {why}" for why, names in failed.items()]


def _first_problem(kernel: str, ranks: Sequence[Problems]) -> str | None:
    """Why a kernel is not used, as a clause that names the first rank unless all have a problem."""
    where = [rank for rank, problems in enumerate(ranks) if kernel in problems]
    if not where:
        return None
    place = f" on rank {where[0]}" * (len(where) < len(ranks))
    return f"because{place} {ranks[where[0]][kernel]}"
