"""Model shapes, and the ways of training them that the benchmarks compare."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.harness import Contender, Result, Turn, print_table
from megatron_lite.arguments.parse import parse
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.state import TokenCounts


@dataclass(frozen=True)
class Shape:
    """A Qwen3-MoE with `experts`, else a Llama with `groups`, else a GPT-2. Tied; no dropout."""

    name: str
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    ffn: int
    groups: int | None = None
    seq_length: int = 256
    batch: int = 4
    experts: int = 0  # each of width `ffn`
    topk: int = 0
    peer_experts: str = "grouped_mm"  # transformers' `experts_implementation`

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_length

    @property
    def model_flags(self) -> str:
        flags = f"""
            --num-layers {self.layers} --hidden-size {self.hidden} --ffn-hidden-size {self.ffn}
            --num-attention-heads {self.heads} --hidden-dropout 0 --attention-dropout 0
            --seq-length {self.seq_length} --max-position-embeddings {self.seq_length}
        """
        llama = f"""
            --group-query-attention --num-query-groups {self.groups} --swiglu --disable-bias-linear
            --normalization RMSNorm --position-embedding-type rope
        """
        sparse = f"--qk-layernorm --num-experts {self.experts} --moe-router-topk {self.topk}"
        return flags + (llama if self.groups else "") + (sparse if self.experts else "")

    @property
    def flags(self) -> str:
        """A whole pretraining job on mock data."""
        return f"""{self.model_flags}
            --micro-batch-size {self.batch} --train-iters 10000 --lr 1e-4 --eval-iters 0
            --mock-data --tokenizer-type NullTokenizer --vocab-size {self.vocabulary}
        """

    @property
    def flops_per_token(self) -> float:
        config = parse(self.flags.split(), world_size=1).config
        model = config.with_vocabulary(self.vocabulary).model
        return model_flops(model_spec(model), TokenCounts.of([self.seq_length])) / self.seq_length

    def transformers_model(self) -> Any:
        from transformers import (
            AutoModelForCausalLM,
            GPT2Config,
            LlamaConfig,
            Qwen3MoeConfig,
            logging,
        )

        logging.set_verbosity_error()
        shared = {
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.seq_length,
            "tie_word_embeddings": True,
            "use_cache": False,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        options = {"attn_implementation": "sdpa"}
        if self.experts:
            options["experts_implementation"] = self.peer_experts
            config = Qwen3MoeConfig(
                num_experts=self.experts,
                num_experts_per_tok=self.topk,
                moe_intermediate_size=self.ffn,
                norm_topk_prob=True,
                num_key_value_heads=self.groups,
                **shared,
            )
        elif self.groups:
            config = LlamaConfig(
                intermediate_size=self.ffn, num_key_value_heads=self.groups, **shared
            )
        else:
            config = GPT2Config(
                n_inner=self.ffn, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **shared
            )
        return AutoModelForCausalLM.from_config(config, **options)


GPT2 = Shape("GPT-2 124M", 12, 768, 12, 50304, ffn=3072, seq_length=1024, batch=32)
LLAMA = Shape("Llama 1.7B", 24, 2048, 16, 131072, ffn=7680, groups=8, seq_length=4096, batch=2)
QWEN_MOE = Shape(
    "Qwen3-MoE 2.6B",
    8,
    2048,
    16,
    49152,
    ffn=768,
    groups=8,
    seq_length=4096,
    batch=2,
    experts=64,
    topk=8,
)
SMALL_LLAMA = Shape("small Llama", 6, 384, 6, 49152, ffn=1024, groups=2)
SMALL_GPT2 = Shape("small GPT-2", 4, 256, 4, 50304, ffn=1024)
SMOLLM2 = Shape("SmolLM2-135M", 30, 576, 9, 49152, ffn=1536, groups=3)
SMALL_QWEN_MOE = Shape("small Qwen3-MoE", 4, 384, 6, 4096, ffn=256, groups=2, experts=32, topk=4)
TINY = Shape("tiny", 2, 32, 4, 256, ffn=64, groups=2, seq_length=16)  # for trying a benchmark out
TINY_MOE = replace(TINY, name="tiny MoE", experts=4, topk=2)


def ours(name: str, flags: str, work: float, ranks: int = 1, threads: int = 2) -> Contender:
    """The real training loop, data loading included. Each step counts as `work`."""
    return Contender(name, partial(_train_ours, flags, work), ranks, threads, tuned_allocator=True)


def transformers(name: str, shape: Shape, compiled: bool = False, tuned: bool = False) -> Contender:
    """A plain loop: sdpa attention, fused AdamW and clipping. On a GPU, under bf16 autocast.

    `tuned` gives it our settings of the allocator and of oneDNN.
    """
    train = partial(_train_transformers, shape, compiled)
    return Contender(name, train, tuned_allocator=tuned, onednn=tuned)


def matmul_ceiling(name: str) -> Contender:
    """FLOP/s of the fastest of a few large fp32 matrix products."""
    return Contender(name, _multiply, tuned_allocator=True, onednn=True)


def print_comparison(shape: Shape, trainers: Sequence[str], results: Mapping[str, Result]) -> None:
    """Each trainer against the first, which is ours, and against the `ceiling` in the results."""
    ours, rows = results[trainers[0]], []
    for name in trainers:
        result = results[name]
        share = result.over(results["ceiling"]) * shape.flops_per_token
        speed, memory = ours.over(result), ours.peak_bytes / result.peak_bytes
        measured = (f"{result.rate:.0f}", f"{share:.0%}", f"{result.peak_bytes / 2**20:.0f}")
        rows.append((name, *measured, f"{speed:.2f}x", f"{memory:.2f}x"))
    header = ("Trainer", "Tokens/s", "Of the ceiling", "Peak MiB", "Our speed", "Our memory")
    print_table(header, rows)


def plain_update(model: Any, optimizer: Any, loss: Any) -> None:
    """The rest of a peer's step, once it has its loss."""
    import torch

    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()


def _train_ours(flags: str, work: float, turn: Turn) -> None:
    from megatron_lite import api
    from megatron_lite.hooks import TrainingHooks

    class TakingTurns(TrainingHooks):
        def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
            turn(work)

    api.pretrain(flags, hooks=[TakingTurns()])


def _train_transformers(shape: Shape, compiled: bool, turn: Turn) -> None:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model = shape.transformers_model().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model) if compiled else model
    while True:
        tokens = torch.randint(shape.vocabulary, (shape.batch, shape.seq_length), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = forward(input_ids=tokens, labels=tokens).loss
        plain_update(model, optimizer, loss)
        turn(shape.tokens)


def _multiply(turn: Turn) -> None:
    import torch

    flops = 2**36  # in each turn: about half a second

    def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> float:
        started = time.perf_counter()
        for _ in range(flops // (2 * a.numel() * len(b))):
            torch.mm(a, b.T, out=out)
        return time.perf_counter() - started

    sizes = [(2048, 2048, 2048), (4096, 1024, 1024), (1024, 512, 2048)]
    candidates = [(torch.randn(m, k), torch.randn(n, k), torch.zeros(m, n)) for m, k, n in sizes]
    fastest = min(candidates, key=lambda operands: min(multiply(*operands) for _ in range(2)))
    while True:
        multiply(*fastest)
        turn(flops)
