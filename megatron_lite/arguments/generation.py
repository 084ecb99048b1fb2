"""The flags of `megatron-lite generate`: its own, and those of training that load a model."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from megatron_lite.arguments.flag import Flag, Flags, add_flags
from megatron_lite.arguments.parse import parse
from megatron_lite.arguments.parser import Parser
from megatron_lite.arguments.table import FLAGS, GROUPS
from megatron_lite.arguments.values import (
    BATCH,
    COUNT,
    FILE,
    NUMBER,
    POSITIVE,
    Float,
    Integer,
    Text,
)
from megatron_lite.config import FP32_TINY, Config, GenerationConfig, SftConfig
from megatron_lite.errors import ConfigError

# Attention kernels are tried at start-up on sequences of at most this. Longer prompts still run.
_KERNEL_TRIAL_LENGTH = 8192


class _AnyText:
    metavar = "TEXT"

    def __call__(self, word: str) -> str:
        if any("\ud800" <= character <= "\udfff" for character in word):
            raise argparse.ArgumentTypeError("the text is not valid UTF-8")
        return word


# fmt: off
GENERATION = (
    Flag("--load", Text("SOURCE", is_path=True), "a run's --save folder or one iter_* folder in "
         "it, a PEFT adapter, or a Hugging Face name or folder", required=True),
    Flag("--prompt", _AnyText(), "text to continue as it is; several make a batch", nargs="+",
         accumulates=True),
    Flag("--prompts-file", FILE, "a .txt file with a prompt on each line, or rows as fine-tuning "
         "reads them"),
    Flag("--chat", None, "talk to the model, through its chat template"),
    Flag("--max-new-tokens", POSITIVE, "the most for each prompt", GenerationConfig.max_new_tokens),
    Flag("--temperature", NUMBER, "0 is greedy (default 0, or 1 with --top-k or --top-p)", None),
    Flag("--top-k", COUNT, "sample from the N likeliest tokens; 0 is all", GenerationConfig.top_k),
    Flag("--top-p", Float(positive=True, maximum=1), "sample from the fewest tokens whose "
         "probabilities add up to X", GenerationConfig.top_p),
    Flag("--seed", Integer(0, 2**32 - 1), "seeds the sampling", GenerationConfig.seed),
    Flag("--micro-batch-size", BATCH, "prompts that one replica decodes together",
         GenerationConfig.micro_batch_size),
)
# fmt: on

# The flags of training that apply here too, and their help where it differs.
_SHARED = {
    "Loading": """--ckpt-step --lora-base --spec --chat-template --metrics-file --bf16 --fp16
        --transformer-impl --attention-backend --deterministic-mode""",
    "Parallelism": """--tensor-model-parallel-size --sequence-parallel --context-parallel-size
        --expert-model-parallel-size --expert-tensor-parallel-size --pipeline-model-parallel-size
        --num-virtual-stages-per-pipeline-rank --num-layers-per-virtual-pipeline-stage
        --decoder-first-pipeline-num-layers --decoder-last-pipeline-num-layers
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split
        --balance-pipeline-stages --pipeline-model-parallel-layout --use-tp-pp-dp-mapping
        --use-megatron-fsdp --use-torch-fsdp2""",
    "The job": """--distributed-backend --distributed-timeout-minutes --hang-timeout-seconds
        --startup-timeout-seconds""",
}
_HELP = {
    "--ckpt-step": "load this iteration, not the newest",
    "--bf16": "hold the weights and compute in bfloat16 (default fp32)",
    "--fp16": "the same in float16",
    "--use-megatron-fsdp": "ZeRO-3: shard the weights over the replicas; slow, but small",
}
_ARCHITECTURE = ("Model", "Positions", "Multi-latent attention", "Mixture of experts")


@dataclass(frozen=True)
class _LoadingOnly(SftConfig):
    """The recipe of generation: it loads a model and a chat template as SFT does, and no more."""

    logs_training = False


@dataclass(frozen=True)
class GenerateInvocation:
    config: Config  # of a run that only loads the model
    settings: GenerationConfig
    prompts: tuple[str, ...]
    prompts_file: str | None
    chat: bool
    notes: tuple[str, ...]


def parse_generate(
    argv: Sequence[str], world_size: int, limit_time: Callable[[float], None] = lambda seconds: None
) -> GenerateInvocation:
    given = vars(_full_parser().parse_args(argv))
    own_parser = Parser()
    add_flags(own_parser, "", GENERATION)
    for_loading = own_parser.parse_known_args(argv)[1]
    flags = Flags(GENERATION, given)
    _check_input(flags)
    settings = _settings(flags)

    # Any length that the layout can cut will do until the model's positions are known.
    names = ("--tensor-model-parallel-size", "--context-parallel-size")
    multiple = given.get(names[0], 1) * given.get(names[1], 1)
    source = f"--pretrained-checkpoint={flags.load}"
    training_argv = [source, "--skip-train", f"--seq-length={multiple}", *for_loading]
    try:
        invocation = parse(
            training_argv, recipe=_LoadingOnly, world_size=world_size, limit_time=limit_time
        )
    except ConfigError as error:
        raise ConfigError(str(error).replace("--pretrained-checkpoint", "--load")) from None
    config = invocation.config
    length = min(config.model.max_position_embeddings, _KERNEL_TRIAL_LENGTH)
    training = replace(config.training, seq_length=length - length % multiple)
    return GenerateInvocation(
        replace(config, training=training),
        settings,
        flags.prompt,
        flags.prompts_file,
        flags.chat,
        (*invocation.notes, *flags.notes),
    )


def _check_input(flags: Flags) -> None:
    inputs = flags.present("--prompt", "--prompts-file", "--chat")
    if not inputs:
        raise ConfigError(
            "there is nothing to generate for; give --prompt, --prompts-file or --chat."
        )
    if inputs[1:]:
        piped = " To ask one question, pipe it into --chat." if flags.chat else ""
        raise ConfigError(f"{' and '.join(inputs)} cannot go together; keep one.{piped}")
    if flags.prompt and "--chat-template" in flags.given:
        flags.notes.append("--chat-template has no effect on --prompt, which is continued as it is")
    if flags.chat and "--micro-batch-size" in flags.given:
        flags.notes.append("--micro-batch-size has no effect with --chat")


def _settings(flags: Flags) -> GenerationConfig:
    truncates = flags.present("--top-k", "--top-p")
    temperature = float(bool(truncates)) if flags.temperature is None else flags.temperature
    temperature *= temperature >= FP32_TINY
    if not temperature:
        flags.notes += [
            f"{name} has no effect without a --temperature above 0"
            for name in flags.present("--top-k", "--top-p", "--seed")
        ]
    return flags.to_config(GenerationConfig, temperature=temperature)


def _full_parser() -> Parser:
    parser = Parser(
        prog="megatron-lite generate",
        usage="%(prog)s --load SOURCE (--prompt TEXT | --prompts-file FILE | --chat) [flags]",
        description="Continue prompts, or chat. The text goes to stdout, and all else to stderr.",
        epilog="The tokenizer and architecture flags of training are accepted too, for a source "
        "that does not supply them.",
    )
    add_flags(parser, "Generation", GENERATION)
    for title, names in _SHARED.items():
        shared = [flag for flag in FLAGS if flag.name in names.split()]
        add_flags(parser, title, [replace(f, help=_HELP.get(f.name, f.help)) for f in shared])
    described = [flag for title in (*_ARCHITECTURE, "Tokenizer") for flag in GROUPS[title]]
    add_flags(parser, "", described, hidden=True)
    return parser
