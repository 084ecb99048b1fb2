"""Export a checkpoint for transformers or for Megatron."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.arguments.parser import Parser
from megatron_lite.errors import ConfigError
from megatron_lite.formats.folders import find_checkpoints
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
        outcome = _FORMATS[flags.to](folder, output, flags.dtype)
        print(f"exported {folder} to {flags.save} {outcome}")

    load_newest_valid(found, attempt, print)
    return 0


def _to_huggingface(folder: Path, output: Path, dtype: str | None) -> str:
    from megatron_lite.checkpoint.hf.export import export_huggingface

    return f"as a {export_huggingface(folder, output, print, dtype).model_type} model"


def _to_megatron(folder: Path, output: Path, dtype: str | None) -> str:
    from megatron_lite.checkpoint.megatron.export import FLAGS_FILE, export_megatron

    flags = export_megatron(folder, output, print, dtype)
    return f"as torch_dist weights; load them with these flags, from its {FLAGS_FILE}:\n{flags}"


_FORMATS = {"hf": _to_huggingface, "megatron": _to_megatron}


def _parser() -> Parser:
    parser = Parser(prog="megatron-lite convert", description=__doc__)
    add = parser.add_argument
    add("--load", required=True, metavar="DIR", help="a --save folder, or one iter_* folder in it")
    add("--save", required=True, metavar="DIR", help="the folder to write; new or empty")
    add("--to", choices=list(_FORMATS), default="hf", help="the format to write (default hf)")
    add("--ckpt-step", type=int, metavar="N", help="export iteration N, not the latest")
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, help="of the weights (default: the one used in training)")
    return parser
