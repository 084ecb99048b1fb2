"""--dry-run: print a run's plan from its flags. Imports no torch, and reads no training data."""

from megatron_lite.arguments.parse import Invocation
from megatron_lite.data.vocab_size import local_vocab_size
from megatron_lite.formats import huggingface
from megatron_lite.planner.advice import (
    describe_best_layouts,
    describe_faster_schedule,
    describe_fit,
    plan_record,
)
from megatron_lite.planner.forecast import forecast
from megatron_lite.planner.memory_warnings import memory_warnings
from megatron_lite.planner.summary import describe_plan, guess_vocabulary
from megatron_lite.telemetry.metrics_file import append_record


def dry_run(invocation: Invocation) -> None:
    config, notes = invocation.config, list(invocation.notes)
    if source := config.pretrained_source:
        described = huggingface.describe(huggingface.read_hf_config(source), source.location)
        notes += huggingface.notices(described, config)
    vocabulary = local_vocab_size(config.tokenizer) or config.model.vocab_size
    if not vocabulary:
        vocabulary = guess_vocabulary(config)
        notes.append(
            f"the tokenizer's files are not here, so a vocabulary of {vocabulary} is assumed"
            + ("" if config.tokenizer.vocab_size else "; --vocab-size gives another")
        )
    if config.extensions.spec:
        from megatron_lite.extensions import load_extensions  # imports torch, as the spec does

        config = load_extensions(config)
        notes.append("the activations of your blocks are taken to be those of the built-in ones")
    if config.extensions.optimizer:
        notes.append("the state of your optimizer is taken to be as large as Adam's")
    config = config.with_vocabulary(vocabulary)
    if config.lora and not config.lora.token_ids:  # only their number matters here
        config = config.with_trained_tokens(range(len(config.training.lora_tokens)))
    if config.evaluation.prompts:
        from megatron_lite.generation.prompt_rows import check_prompts_file  # imports Jinja

        notes.append(check_prompts_file(config.evaluation.prompts))
    notes += memory_warnings(config, invocation.hints)
    gpu = invocation.gpu
    times = gpu and forecast(config, gpu, invocation.assumed_mfu)
    if path := config.logging.metrics_file:
        append_record(path, plan_record(config, times))

    gib = invocation.gpu_memory_gb or (gpu.gib if gpu else None)
    parts = ["\n".join(notes), describe_plan(config, times), describe_faster_schedule(config, gib)]
    if gib:
        parts.append(describe_fit(config, gib))
    print("\n\n".join(filter(None, parts)), flush=True)
    if gib:  # the search can take seconds, and the plan does not wait for it
        print("", *describe_best_layouts(config, gib, invocation.given), sep="\n")
