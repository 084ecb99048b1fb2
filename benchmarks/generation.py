"""Generation with SmolLM2-135M, in new tokens a second, beside transformers' `generate`.

Greedy, in fp32, from prompts of unlike lengths and with no stop token. The prefill is in the time.
"""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.harness import Contender, Turn, interleave, print_table, uses_onednn
from megatron_lite.arguments.generation import parse_generate
from megatron_lite.config import Config, GenerationConfig

MODEL = "HuggingFaceTB/SmolLM2-135M"
PEERS = {
    "eager": "transformers",
    "mkl": "transformers, without oneDNN",
    "compiled": "transformers, static cache, compiled",
}
PROMPTS = (
    "A tensor-parallel layer splits each matrix over several ranks, and the reason for that is",
    "Once upon a time",
    "The three most important things to check before starting a long training run are",
    "def fibonacci(n):",
    "Dear neighbour, I am writing to you about the apple tree that stands between our gardens, "
    "which has grown so much since last spring that",
    "Water boils at a lower temperature on a mountain because",
    "Question: What is the capital of Australia?\nAnswer:",
    "To make bread, you need flour, water, salt and yeast. First,",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or an absolute path")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, len(PROMPTS)])
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    distinct = [peer for peer in PEERS if peer != "mkl" or uses_onednn()]
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=distinct)
    args = parser.parse_args()
    rows = []
    for size in args.batches:
        job = (args.model, PROMPTS[:size], args.new_tokens)
        contenders = [Contender("megatron_lite", partial(_ours, *job), tuned_allocator=True)]
        for peer in args.peers:
            run = partial(_transformers, *job, peer == "compiled")
            contenders += [Contender(PEERS[peer], run, tuned_allocator=True, onednn=peer != "mkl")]
        results = interleave(contenders, args.rounds, warmup=1)
        ours = results["megatron_lite"]
        rows += [
            (size, name, f"{r.rate:.1f}", f"{ours.over(r):.2f}x", f"{r.peak_bytes / 2**20:.0f}")
            for name, r in results.items()
        ]
    print_table(("Batch", "Decoder", "Tokens/s", "megatron_lite over it", "Peak MiB"), rows)


def _ours(location: str, texts: Sequence[str], new_tokens: int, turn: Turn) -> None:
    from megatron_lite.data.tokenizers import load_tokenizer
    from megatron_lite.data.workload import Workload
    from megatron_lite.generation.engine import generate
    from megatron_lite.generation.prompts import PromptEncoder
    from megatron_lite.run import start_run

    def only_a_tokenizer(config: Config, parallel: object) -> Workload:
        tokenizer = load_tokenizer(config.tokenizer)
        return Workload(
            config.with_vocabulary(tokenizer.vocab_size), tokenizer, lambda *_: iter(())
        )

    config = parse_generate(["--load", location, "--chat"], world_size=1).config
    with start_run(config, only_a_tokenizer, (), time.perf_counter, ()) as run:
        tokenizer, settings = run.workload.tokenizer, GenerationConfig(new_tokens)
        encoder = PromptEncoder(tokenizer, config.model.max_position_embeddings)
        while True:
            results = generate(run.model, tokenizer, list(map(encoder.text, texts)), (), settings)
            turn(sum(len(result.tokens) for result in results))


def _transformers(
    location: str, texts: Sequence[str], new_tokens: int, compiled: bool, turn: Turn
) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(location, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        location, dtype=torch.float32, attn_implementation="sdpa"
    )
    model.to(device)
    model.generation_config.eos_token_id = None
    options: dict[str, Any] = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    if compiled:
        settings: Any = transformers.CompileConfig(dynamic=False)
        settings._compile_all_devices = True  # or it compiles only on a GPU
        options |= {"cache_implementation": "static", "compile_config": settings}
    while True:
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt").to(device)
        with torch.inference_mode():
            new = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        tokenizer.batch_decode(new)
        turn(new.numel())


if __name__ == "__main__":
    main()
