"""Export a checkpoint for transformers, PEFT or Megatron."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.arguments.parser import Parser
from megatron_lite.errors import ConfigError
from megatron_lite.formats.folders import find_checkpoints
from megatron_lite.formats.lora_base import BaseSearch
from megatron_lite.formats.resume import load_newest_valid


def main(argv: Sequence[str]) -> int:
    flags = _parser().parse_args(argv)
    found = find_checkpoints(flags.load, flags.ckpt_step)
    output = Path(os.path.realpath(flags.save))
    if found is None:
        raise ConfigError(f"--load {flags.load} holds no checkpoint; give a run's --save folder.")
    if found.kind != "megatron_lite":
        raise ConfigError(
            f"--load {flags.load} was not saved by megatron_lite. Start a run from it with "
            "--pretrained-checkpoint, and export a checkpoint of that run."
        )
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"--save {flags.save} is not an empty folder; give a new one.")

    def attempt(folder: Path) -> None:
        outcome = _FORMATS[flags.to](folder, output, flags.dtype, BaseSearch(flags.lora_base))
        print(f"exported {folder} to {flags.save} {outcome}")

    load_newest_valid(found, attempt, print)
    return 0


def _to_huggingface(folder: Path, output: Path, dtype: str | None, search: BaseSearch) -> str:
    from megatron_lite.checkpoint.hf.export import export_huggingface

    target = export_huggingface(folder, output, print, dtype, search=search)
    return f"as a {target.model_type} model"


def _to_peft(folder: Path, output: Path, dtype: str | None, search: BaseSearch) -> str:
    from megatron_lite.checkpoint.lora.peft_export import export_peft

    return f"as a PEFT adapter of {export_peft(folder, output, print, dtype, search)}"


def _to_megatron(folder: Path, output: Path, dtype: str | None, search: BaseSearch) -> str:
    from megatron_lite.checkpoint.megatron.export import FLAGS_FILE, export_megatron

    flags = export_megatron(folder, output, print, dtype, search=search)
    return f"as torch_dist weights; load them with these flags, from its {FLAGS_FILE}:\n{flags}"


_FORMATS = {"hf": _to_huggingface, "peft": _to_peft, "megatron": _to_megatron}


def _parser() -> Parser:
    parser = Parser(prog="megatron-lite convert", description=__doc__)
    add = parser.add_argument
    add("--load", required=True, metavar="DIR", help="a --save folder, or one iter_* folder in it")
    add("--save", required=True, metavar="DIR", help="the folder to write; new or empty")
    add(
        "--to",
        choices=list(_FORMATS),
        default="hf",
        help="the format to write (default hf); hf and megatron merge any LoRA adapter",
    )
    add(
        "--lora-base",
        nargs="+",
        default=[],
        metavar="SOURCE",
        help="where the base of an adapter is, if it has moved",
    )
    add("--ckpt-step", type=int, metavar="N", help="export iteration N, not the latest")
    dtypes = ["float32", "bfloat16", "float16"]
    add(
        "--dtype",
        choices=dtypes,
        help="of the weights (default: that of training; for peft, float32)",
    )
    return parser
