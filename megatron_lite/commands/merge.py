"""`megatron-lite merge`: join the preprocessed datasets of a folder into one."""

from collections.abc import Sequence
from pathlib import Path

from megatron_lite.arguments.parser import Parser
from megatron_lite.data.merge import merge_datasets
from megatron_lite.errors import ConfigError, DataError


def main(argv: Sequence[str]) -> int:
    if "--multimodal" in argv:
        raise ConfigError("--multimodal is not supported: only text datasets can be merged.")
    parser = Parser(prog="megatron-lite merge", description="Join datasets, in order of name.")
    parser.add_argument("--input", required=True, metavar="DIR", help="holds .bin and .idx pairs")
    parser.add_argument("--output-prefix", required=True, metavar="P", help="write P.bin and P.idx")
    flags = parser.parse_args(argv)
    prefixes = _dataset_prefixes(Path(flags.input))
    if Path(flags.output_prefix).resolve() in [prefix.resolve() for prefix in prefixes]:
        raise ConfigError(
            f"--output-prefix {flags.output_prefix} is one of the datasets in --input, and would "
            "be merged into itself; remove it, or write to another folder."
        )
    merged = merge_datasets(prefixes, flags.output_prefix, print)
    print(
        f"merged {len(prefixes)} datasets: {merged.documents:,} documents and "
        f"{merged.bytes // merged.dtype.itemsize:,} tokens; "
        f"train with --data-path {flags.output_prefix}"
    )
    return 0


def _dataset_prefixes(folder: Path) -> list[Path]:
    try:
        # Hidden files include the `._NAME.bin` that macOS leaves on shared disks.
        files = {path for path in folder.iterdir() if not path.name.startswith(".")}
    except OSError as error:
        raise ConfigError(f"--input {folder} cannot be listed: {error.strerror}.") from None
    partners = {".bin": ".idx", ".idx": ".bin"}
    for path in sorted(files):
        if path.suffix in partners and path.with_suffix(partners[path.suffix]) not in files:
            raise DataError(f"{path} has no {partners[path.suffix]} beside it; restore or move it.")
    if not (names := sorted(path.stem for path in files if path.suffix == ".idx")):
        raise ConfigError(f"--input {folder} holds no .bin and .idx files.")
    return [folder / name for name in names]
