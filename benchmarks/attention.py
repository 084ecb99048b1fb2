"""Core attention under a sliding window against full attention, forward and backward."""

import argparse
from dataclasses import replace
from functools import partial

from benchmarks.harness import Contender, Turn, interleave, print_table
from megatron_lite.config import Config, KernelConfig, ModelConfig, TrainingConfig

HEADS, GROUPS, HEAD_SIZE = 8, 4, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    args = parser.parse_args()
    tokens, window = (256, 16) if args.tiny else (8192, 512)

    width = HEADS * HEAD_SIZE
    full = ModelConfig(1, width, HEADS, GROUPS, HEAD_SIZE, width, tokens, attention_dropout=0.0)
    windowed = replace(full, window_size=window - 1)
    cases = {
        "full": (full, tokens),
        f"window of {window}": (windowed, tokens),
        "the window, and sinks": (replace(windowed, softmax_type="learnable"), tokens),
        "the window, and a soft cap": (replace(windowed, attn_logit_softcapping=50.0), tokens),
        f"the window, in {4 * tokens:,} tokens": (windowed, 4 * tokens),
    }
    contenders = [
        Contender(name, partial(attend, *case), tuned_allocator=True)
        for name, case in cases.items()
    ]
    results = interleave(contenders, args.rounds, warmup=1)
    print(f"One sequence of {tokens:,} tokens; {HEADS} heads of {HEAD_SIZE}, in {GROUPS} groups.\n")
    rows = (
        (name, f"{r.rate:.0f}", f"{r.over(results['full']):.2f}x") for name, r in results.items()
    )
    print_table(("Attention", "Tokens/s", "Speed"), rows)


def attend(model: ModelConfig, tokens: int, turn: Turn) -> None:
    """With the kernel that a run would choose: in bf16 on a GPU, and in fp32 on a CPU."""
    import torch

    from megatron_lite.kernels.choose import choose_kernels
    from megatron_lite.kernels.interface import PackedSeqParams
    from megatron_lite.spec.core_attention import core_attention_spec

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    settings = KernelConfig("bfloat16" if on_gpu else "float32")
    dtype = getattr(torch, settings.dtype)
    model = replace(model, vocab_size=128, padded_vocab_size=128)
    kernels = choose_kernels(
        Config(model, TrainingConfig(tokens, 1, 1), kernels=settings), device, None
    )
    print(kernels.description)
    spec = core_attention_spec(model, 0)
    attention = kernels.attention(spec, HEADS, GROUPS)

    shapes = [(tokens, n, HEAD_SIZE) for n in (HEADS, GROUPS, GROUPS)] + [(HEADS,)] * spec.has_sinks
    inputs = [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
    q, k, v, *sinks = inputs
    cu_seqlens = torch.tensor([0, tokens], dtype=torch.int32, device=device)
    packed, grad = PackedSeqParams((tokens,), tokens, cu_seqlens), torch.randn_like(q).flatten(1)
    while True:
        torch.autograd.grad(attention(q, k, v, packed, *sinks), inputs, grad)
        turn(tokens)


if __name__ == "__main__":
    main()
