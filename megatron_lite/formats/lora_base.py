"""The base of a LoRA checkpoint: recording it, finding it again, and keeping it from deletion."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from megatron_lite.config import ModelSource
from megatron_lite.errors import CheckpointError, ConfigError, Error, StorageError
from megatron_lite.formats import folders, hub, huggingface
from megatron_lite.formats.manifest import Base, WeightsKind, read_manifest
from megatron_lite.formats.storage import is_folder, read_range, read_stored, real_path

NEEDED_BY = "needed_by"  # a folder in a checkpoint, with a file for each LoRA run on top of it


@dataclass(frozen=True)
class WeightsLocation:
    """Where a model's weights are: one checkpoint's folder, or a Hugging Face model."""

    kind: WeightsKind
    source: ModelSource

    @property
    def folder(self) -> Path:
        return hub.folder_of(self.source)

    def fingerprint(self) -> dict[str, str]:
        """The SHA-256 of each file that decides the weights. Our index has the rest's checksums."""
        if self.kind == "megatron_lite":
            return {"index.json": read_manifest(self.folder).index_sha256}
        if self.kind == "megatron":
            names = folders.names_in(self.folder)
            paths = [self.folder / n for n in names if n.endswith((".metadata", ".distcp"))]
        else:
            config = hub.fetch_file(self.source, "config.json")
            paths = [*filter(None, [config]), *huggingface.weight_files(self.source)]
        with ThreadPoolExecutor() as pool:
            return dict(zip((path.name for path in paths), pool.map(_sha256, paths), strict=True))


@dataclass
class BaseSearch:
    """Finds the base of an adapter, and of each adapter below that one."""

    given: Sequence[str] = ()  # by --lora-base; each must turn out to be a base
    hints: Sequence[str] = ()  # to look at last
    verifies: bool = True  # whether to hash another format's files; one rank of a job does
    _used: set[str] = field(default_factory=set)

    def find(self, folder: Path, base: Base) -> WeightsLocation:
        """The base of the checkpoint in `folder`. No older checkpoint could stand in for it."""
        changed = None
        for location in (*self.given, *_likely_locations(folder, base), *self.hints):
            for place in _places(location, base, is_given=location in self.given):
                if (difference := self._difference(place, base)) is None:
                    self._used.add(location)
                    return place
                changed = changed or f"{place.source.location}, {difference}"
        name = base.location + (f" (commit {base.commit})" if base.commit else "")
        found = f"The model found is not that one: {changed}" if changed else "It is missing"
        raise ConfigError(
            f"{folder} holds only LoRA adapters, and needs their base, {name}. {found}. Restore "
            "it, or name an unchanged copy with --lora-base."
        )

    def check_all_used(self, loaded: str) -> None:
        if unused := [location for location in self.given if location not in self._used]:
            raise ConfigError(
                f"{unused[0]} was named as the base of an adapter, but {loaded} was not trained "
                "on the model there; leave it out, or name the right one with --lora-base."
            )

    def _difference(self, place: WeightsLocation, base: Base) -> str | None:
        if not (self.verifies or place.kind == "megatron_lite"):
            return None
        try:
            found = place.fingerprint()
        except StorageError:
            raise
        except Error as error:
            return f"which cannot be read ({error})"
        names = [n for n in sorted({*found, *base.sha256}) if found.get(n) != base.sha256.get(n)]
        return f"whose {names[0]} has changed" if names else None


def record_base(
    place: WeightsLocation, save: str, known: Base | None, say: Callable[[str], None]
) -> Base:
    """The manifest's entry for a base, which is also marked as needed by `save`. For one rank."""
    try:
        if place.kind == "megatron_lite":
            _mark_needed(place.folder, save)
    except OSError as error:
        say(
            f"WARNING: cannot write in {place.folder} ({error.strerror}), so the run that saved it "
            "does not know that these adapters need it; see that its retention keeps it"
        )
    location, commit = place.source.location, place.source.commit
    sha256 = known.sha256 if known else place.fingerprint()
    if commit:
        return Base(place.kind, location, sha256, commit=commit)
    location = real_path(location)
    return Base(place.kind, location, sha256, os.path.relpath(location, real_path(save)))


def _mark_needed(base: Path, save: str) -> None:
    name = os.fsencode(real_path(save))
    (base / NEEDED_BY).mkdir(exist_ok=True)
    with (base / NEEDED_BY / f"{hashlib.sha256(name).hexdigest()[:16]}.txt").open("wb") as file:
        file.write(name + b"\n")
        file.flush()
        os.fsync(file.fileno())


def dependent_runs(folder: Path) -> list[str]:
    """The runs that need a checkpoint. One that is gone may only have moved, so it still counts."""
    paths = (folder / NEEDED_BY / name for name in folders.names_in(folder / NEEDED_BY))
    return [read_range(path, 0, 4096).decode(errors="replace").strip() for path in paths]


def _likely_locations(folder: Path, base: Base) -> list[str]:
    """The base's recorded path, its path relative to the adapter, and any `.replaced` copies."""
    places = [base.location]
    if base.relative_path:
        places.append(os.path.normpath(Path(real_path(str(folder))).parent / base.relative_path))
    if base.kind == "megatron_lite":
        paths = [Path(place) for place in places]
        for path in (path for path in paths if is_folder(path.parent)):
            names = folders.names_in(path.parent)
            places += [str(path.parent / n) for n in names if n.startswith(f"{path.name}.replaced")]
    return places


def _places(location: str, base: Base, is_given: bool) -> Iterator[WeightsLocation]:
    """The models of the base's kind at a location. A save folder may hold several."""
    if base.commit and location == base.location:
        source = hub.with_listing(ModelSource(location, base.commit), lambda note: None)
        yield WeightsLocation(base.kind, source)
    elif is_folder(root := Path(location)):
        saved = [folders.iteration_folder(root, i) for i in folders.saved_iterations(root)]
        found = None
        with suppress(CheckpointError):
            found = folders.find_checkpoints(location)
        if found and found.kind == base.kind:
            others = saved if base.kind == "megatron_lite" else []
            for each in dict.fromkeys([*found.candidates[:1], *others]):
                yield WeightsLocation(base.kind, ModelSource(str(each)))
    elif is_given and not os.path.lexists(location):
        source = hub.with_listing(hub.find_model("--lora-base", location), lambda note: None)
        yield from [WeightsLocation("huggingface", source)] * (base.kind == "huggingface")


def _sha256(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return read_stored(read, path)
