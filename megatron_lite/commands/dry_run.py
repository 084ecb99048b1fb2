"""--dry-run: the plan of a run, from its flags alone. Imports no torch, and reads no data."""

from collections.abc import Iterator
from pathlib import Path

from megatron_lite.arguments.parse import Invocation
from megatron_lite.config import Config, ParallelConfig, TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import DataError
from megatron_lite.planner import memory
from megatron_lite.planner.layout_search import USABLE_SHARE, best_layouts, layout_flags
from megatron_lite.planner.memory import GIB, format_bytes
from megatron_lite.spec.model import count_parameters
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.telemetry.metrics_file import append_record


def dry_run(invocation: Invocation) -> None:
    config, notes = invocation.config, list(invocation.notes)
    vocabulary = _vocabulary_on_disk(config.tokenizer) or config.model.vocab_size
    if not vocabulary:
        vocabulary = memory.guess_vocabulary(config)
        notes.append(
            f"the tokenizer's files are not here, so a vocabulary of {vocabulary} is assumed"
            + ("" if config.tokenizer.vocab_size else "; --vocab-size gives another")
        )
    config = config.with_vocabulary(vocabulary)
    if path := config.logging.metrics_file:
        append_record(path, _plan_record(config))

    parts = ["\n".join(notes), memory.describe_plan(config)]
    if invocation.gpu_memory_gb:
        parts.append(_verdict(config, invocation.gpu_memory_gb))
        parts.append("\n".join(_alternatives(config, invocation.gpu_memory_gb)))
    print("\n\n".join(filter(None, parts)))


def _vocabulary_on_disk(tokenizer: TokenizerConfig) -> int | None:
    if tokenizer.tokenizer_type == "NullTokenizer":
        return tokenizer.vocab_size
    if tokenizer.tokenizer_type in ("HuggingFaceTokenizer", "SFTTokenizer"):
        return _hugging_face_vocabulary(tokenizer)
    files = [tokenizer.tokenizer_model]
    if tokenizer.tokenizer_type == "GPT2BPETokenizer":
        files = [tokenizer.vocab_file, tokenizer.merge_file]
    if all(file and _is_file(Path(file)) for file in files):
        return load_tokenizer(tokenizer).vocab_size
    return None


def _hugging_face_vocabulary(tokenizer: TokenizerConfig) -> int | None:
    """Read without transformers, which takes seconds to import."""
    folder = tokenizer.tokenizer_model
    if not folder or not _is_file(path := Path(folder, "tokenizer.json")):
        return None
    from tokenizers import Tokenizer

    try:
        ids: dict[str, int] = Tokenizer.from_file(str(path)).get_vocab()
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"{path} is not a tokenizer: {error}") from None
    return max(ids.values(), default=-1) + 1 + len(set(tokenizer.add_special_tokens) - ids.keys())


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a folder of the cluster's that may not be entered from here
        return False


def _plan_record(config: Config) -> dict[str, object]:
    return {
        "event": "plan",
        "parameters": count_parameters(config.model),
        "flops_per_step": memory.flops_per_step(config),
        "layers_per_stage": layers_per_stage(config),
        "memory_bytes_per_stage": [stage.total for stage in memory.memory_per_stage(config)],
        "pipeline_bubble": memory.pipeline_bubble(
            config.layout, memory.microbatches_per_step(config)
        ),
        "vocab_size": config.model.vocab_size,
    }


def _verdict(config: Config, gib: float) -> str:
    peak = memory.peak_memory(config)
    needs = f"its fullest stage needs {format_bytes(peak)}"
    if peak > gib * GIB:
        return f"This layout does not fit in {gib:g} GiB: {needs}."
    if peak > USABLE_SHARE * gib * GIB:
        return (
            f"This layout only just fits in {gib:g} GiB: {needs}, which may leave too little for "
            "CUDA and NCCL."
        )
    return f"This layout fits in {gib:g} GiB: {needs}."


def _alternatives(config: Config, gib: float) -> Iterator[str]:
    world, spare = config.layout.world_size, f"with {1 - USABLE_SHARE:.0%} to spare"
    candidates = best_layouts(config, gib * GIB)
    if not candidates:
        fp32 = ", --bf16" if config.kernels.dtype == "float32" else ""
        yield (
            f"No layout of this batch fits {spare} at --world-size {world}; try more ranks{fp32} "
            "or a shorter --seq-length."
        )
        return
    yield f"The best layouts that fit {spare}, likely fastest first."
    leftovers = " and ".join(_flags_to_remove(config.layout))
    yield "Add one line to your flags" + (f", and remove {leftovers}:" if leftovers else ":")
    for candidate in candidates:
        layout = candidate.config.layout
        bubble = memory.pipeline_bubble(layout, memory.microbatches_per_step(candidate.config))
        yield f"\n  # DP {layout.dp}, {format_bytes(candidate.peak_bytes)}, bubble {bubble:.1%}"
        yield f"  {layout_flags(candidate.config)}"


def _flags_to_remove(layout: ParallelConfig) -> list[str]:
    """Those that no later flag can undo."""
    flags = {
        "the virtual-stage flags": layout.virtual_stages > 1,
        "the recompute flags": layout.recompute_granularity,
        "--sequence-parallel": layout.sequence_parallel,
        "--decoder-first-pipeline-num-layers": layout.decoder_first_pipeline_num_layers,
        "--decoder-last-pipeline-num-layers": layout.decoder_last_pipeline_num_layers,
        "--account-for-embedding-in-pipeline-split": layout.account_for_embedding_in_pipeline_split,
        "--account-for-loss-in-pipeline-split": layout.account_for_loss_in_pipeline_split,
    }
    return [flag for flag, given in flags.items() if given]
