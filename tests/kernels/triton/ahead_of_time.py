"""Compile for an H100, with no GPU, every kernel that a model of each real size would launch.

Run as a module, with the names of some `SIZES`, to print one JSON line for each distinct kernel.
It needs a process of its own, because Triton cannot compile where it was imported to interpret.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.adam import FlatBuffers
from megatron_lite.kernels.fused import Residual, VocabShard
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.kernels.norm import LocalNorm
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.adam import TritonAdam
from megatron_lite.kernels.triton.ops import TritonOps
from megatron_lite.kernels.triton.trials import TRIALS
from tests.support import CLAMPED, GPT, LLAMA

H100 = GPUTarget("cuda", 90, 32)
TOKENS = 4096


def sized(model, hidden, heads, groups, ffn, vocabulary, **options):
    sizes = {"hidden_size": hidden, "ffn_hidden_size": ffn, "kv_channels": hidden // heads}
    sizes |= {"num_attention_heads": heads, "num_query_groups": groups}
    sizes |= {"vocab_size": vocabulary, "padded_vocab_size": -(-vocabulary // 1024) * 1024}
    return replace(model, **sizes | options)


ROPE = {"position_embedding_type": "rope"}
SIZES = {
    "gpt2-124m": (sized(GPT, 768, 12, 12, 3072, 50257, hidden_dropout=0.1), torch.bfloat16, 1),
    "llama-1.7b": (sized(LLAMA, 2048, 16, 8, 7680, 131072), torch.bfloat16, 1),
    "smollm2-135m": (sized(LLAMA, 576, 9, 3, 1536, 49152), torch.float32, 1),
    "qwen2-7b": (sized(LLAMA, 3584, 28, 4, 18944, 151936, qkv_bias=True), torch.bfloat16, 1),
    "llama-70b": (sized(LLAMA, 8192, 64, 8, 28672, 128256), torch.bfloat16, 8),
    "llama-405b": (sized(LLAMA, 16384, 128, 8, 53248, 128256), torch.bfloat16, 8),
    "qwen3-30b-a3b": (
        sized(
            LLAMA,
            2048,
            32,
            4,
            6144,
            151936,
            num_experts=128,
            moe_router_topk=8,
            moe_ffn_hidden_size=768,
        ),
        torch.bfloat16,
        1,
    ),
    "gpt-8192": (
        sized(GPT, 8192, 64, 64, 32768, 256000, hidden_dropout=0.1, activation="gelu"),
        torch.float16,
        4,
    ),
    "gpt-8192-bf16": (sized(GPT, 8192, 64, 8, 32768, 50257, hidden_dropout=0.1), torch.bfloat16, 1),
    "gpt-4096-fp32": (sized(GPT, 4096, 32, 32, 16384, 50257, hidden_dropout=0.1), torch.float32, 1),
    "llama-70b-fp32": (sized(LLAMA, 8192, 64, 8, 28672, 128256), torch.float32, 8),
    "partial-rotary": (
        sized(
            GPT, 6144, 64, 8, 24576, 256000, activation="squared_relu", rotary_percent=0.5, **ROPE
        ),
        torch.bfloat16,
        2,
    ),
    "clamped-and-capped": (
        sized(GPT, 2304, 8, 4, 9216, 256000, **CLAMPED, final_logit_softcapping=30.0),
        torch.bfloat16,
        1,
    ),
    "interleaved": (
        sized(
            GPT, 4096, 16, 16, 11008, 50400, activation="swiglu", rotary_interleaved=True, **ROPE
        ),
        torch.bfloat16,
        1,
    ),
    "bf16-state": (
        sized(LLAMA, 2048, 32, 4, 6144, 151936, num_experts=8, moe_ffn_hidden_size=768),
        torch.bfloat16,
        1,
        torch.bfloat16,
    ),
}


def launch_everything(model, dtype, tp, state_dtype=torch.float32):
    ops, width = TritonOps(model, TRIALS), model.hidden_size

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def states(width):
        return empty(TOKENS, width).requires_grad_()

    def parameter(size, exists=True):
        if not exists:
            return None
        made = nn.Parameter(empty(size))
        attach_main_grad(made, empty(size, dtype=state_dtype))
        return made

    def backward(*outputs):
        torch.autograd.backward(outputs, [empty(*out.shape) for out in outputs])

    norm = LocalNorm(parameter(width), parameter(width, model.normalization == "LayerNorm"), model)
    update = LinearOutput(states(width), parameter(width, model.mlp_bias), bias_added=tp == 1)
    within_a_stage = Residual(states(width), update, model.hidden_dropout, seed=2**62)
    backward(*ops.add_norm(within_a_stage, norm))
    backward(ops.add_norm(within_a_stage, norm)[1])  # the final norm
    backward(*ops.add_norm(within_a_stage._replace(stream=None), norm))  # after the embedding
    backward(*ops.add_norm(Residual(states(width)), norm))  # the start of a stage
    backward(ops.add(within_a_stage))  # and its end

    ffn = model.ffn_hidden_size // tp * (1 + model.gated_linear_unit)
    backward(ops.activation(LinearOutput(states(ffn), parameter(ffn, model.mlp_bias))))

    if experts := model.num_experts:
        order = Permutation.sorting(empty(TOKENS, model.moe_router_topk, dtype=torch.int64))
        backward(
            order.unpermute(order.permute(states(width), ops), states(model.moe_router_topk), ops)
        )
        shape, ids = (experts, model.moe_ffn_hidden_size, width), empty(experts, dtype=torch.int64)
        ops.add_expert_grads_(empty(*shape, dtype=state_dtype), empty(*shape), ids, ids)

    heads = [model.num_attention_heads // tp, *[model.num_query_groups // tp] * 2]
    size, rotary = sum(heads) * model.kv_channels, None
    if model.position_embedding_type == "rope":
        pairs = int(model.kv_channels * model.rotary_percent) // 2
        rotary = (empty(TOKENS, 1, pairs, dtype=torch.float32),) * 2
    qkv = LinearOutput(states(size), parameter(size, model.qkv_bias))
    backward(*ops.split_qkv(qkv, heads, rotary))

    columns = model.padded_vocab_size // tp
    vocab = VocabShard(0, columns - 7, (lambda x: x.repeat(tp, 1, 1)) if tp > 1 else None)
    labels, losses = empty(TOKENS, dtype=torch.int64), empty(TOKENS, dtype=torch.float32)
    for gain in (None, 1.0):
        ops.cross_entropy_(empty(TOKENS, columns), labels, losses, vocab, gain)

    state = empty(2**20, dtype=torch.float32)
    copy, stored = empty(2**20) if dtype.itemsize == 2 else None, empty(2**20, dtype=state_dtype)
    buffers = FlatBuffers(state, stored, [stored] * 2, copy, [slice(3, 9999)])
    TritonAdam(OptimizerConfig(), [buffers])(step=1, lr=0.1, weight_decay=0.1, grad_factor=1.0)


def compile_launch(kernel, num_warps, arguments):
    """Specialise on the arguments exactly as a real launch does."""
    backend, options = make_backend(H100), {"num_warps": num_warps}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, _ = bind(**arguments)
    keywords = arguments | options  # which it checks for names that Triton keeps for itself
    _, signature, constants, hints = kernel._pack_args(backend, keywords, bound, specialization, {})
    return triton.compile(ASTSource(kernel, signature, constants, hints), H100, options)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = compiled.asm["ptx"]
    return {
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "atomics": len(re.findall(r"\b(atom|red)\.", ptx)),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v[24]\.", ptx)),
        "narrow_accesses": len(re.findall(r"(ld|st)\.global(\.L1::\w+)?\.b16", ptx)),
    }


def main(names):
    seen = set()
    for name in names:

        def launch(kernel, grid, num_warps, name=name, **arguments):
            compiled = compile_launch(kernel, num_warps, arguments)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                line = {"model": name, "kernel": kernel.__name__, "warps": num_warps}
                line["programs"] = math.prod(grid)
                print(json.dumps(line | resources(compiled)), flush=True)

        launcher.launch = launch
        launch_everything(*SIZES[name])


if __name__ == "__main__":
    main(sys.argv[1:] or SIZES)
