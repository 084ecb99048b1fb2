"""Refuses a job whose ranks disagree on software, device, settings or the content of their files.

The ranks compare through the job's store, before any collective, which such a difference could
hang. Where they agree, each makes a fixed number of small requests, whatever the size of the job.
"""

import hashlib
import json
import os
import socket
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

import megatron_lite
from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.barrier import StoreBarrier, poll
from megatron_lite.parallel.failure import name_ranks
from megatron_lite.supervision.facts import Fact, Facts, settings_of
from megatron_lite.supervision.input_files import choose_checkpoint, inputs_of

_MAX_LISTED = 8  # differences in the message
_MAX_LISTED_VALUES = _MAX_LISTED_HOSTS = 4
_PROBE_SECONDS = 3  # for a new file to appear on another node
_DEVICE = "the device"

Report = tuple[int, str, Mapping[str, Sequence[str]]]
"""A rank, its host, and its `Fact` for each label on which the ranks differ."""


def check_same_platform(device: torch.device, barrier: StoreBarrier) -> None:
    """Raise if ranks differ in device or version. It runs before their settings are compared."""
    facts = {
        _DEVICE: Fact(device.type, "a GPU" if device.type == "cuda" else "only the CPU"),
        "the version of megatron_lite": Fact.of(megatron_lite.__version__),
        "the version of torch": Fact.of(torch.__version__.partition("+")[0]),
    }
    if barrier.size > 1:
        _require_equal(facts, barrier)


def check_same_inputs(given: Config, config: Config, barrier: StoreBarrier) -> None:
    """Compare the settings as `given`, and the files of `config`, whose Hub names are resolved."""
    if barrier.size == 1:
        return
    inputs = inputs_of(config, choose_checkpoint(config, barrier))
    saves = config.checkpoint.save and not config.training.skip_train
    save = Path(os.path.realpath(config.checkpoint.save or "")) if saves else None
    identities = {name: files.identity() for name, files in inputs.items()} | {"--save": str(save)}
    copies = _differing(identities, barrier)  # the rest are shared files, which need no reading
    facts = settings_of(given)
    with barrier.sync_errors():
        for name in (name for name in copies if name in inputs):
            facts |= inputs[name].contents()
    with _probe_folder(save if "--save" in copies else None, barrier) as shared:
        _require_equal(facts | shared, barrier)


def describe_differences(labels: Sequence[str], reports: Sequence[Report]) -> str:
    """The message for the user. The value that most ranks have is given last."""
    lines = ["the ranks of this job disagree, so nothing was trained:"]
    for label in labels[:_MAX_LISTED]:
        sides: defaultdict[str, list[Report]] = defaultdict(list)
        for report in sorted(reports, key=lambda report: report[0]):
            sides[report[2][label][0]].append(report)
        usual, *odd = sorted(sides.values(), key=len, reverse=True)
        listed = [_describe_side(label, side) for side in odd[:_MAX_LISTED_VALUES]]
        listed += ["yet others differ"] * (len(odd) > _MAX_LISTED_VALUES)
        lines.append(f"  {label}: {'; '.join(listed)}, but {_describe_side(label, usual)}")
    if len(labels) > _MAX_LISTED:
        lines.append(f"  and {len(labels) - _MAX_LISTED} more")
    if _DEVICE in labels:
        lines.append(
            "Check nvidia-smi, CUDA_VISIBLE_DEVICES and --distributed-backend on the hosts with "
            "no GPU, or leave those hosts out of the job."
        )
    if list(labels) != [_DEVICE]:
        lines.append(
            "Give every node the same software, the same flags and the same files. Paths may "
            "differ where the files are equal."
        )
    return "\n".join(lines)


def _describe_side(label: str, side: Sequence[Report]) -> str:
    hosts = list(dict.fromkeys(host for _, host, _ in side))
    where = ", ".join(hosts[:_MAX_LISTED_HOSTS] + ["..."] * (len(hosts) > _MAX_LISTED_HOSTS))
    ranks, verb = name_ranks(rank for rank, _, _ in side), "has" if len(side) == 1 else "have"
    return f"{ranks} on {where} {verb} {side[0][2][label][1]}"


def _require_equal(facts: Facts, barrier: StoreBarrier) -> None:
    """Raise a ConfigError on all ranks, naming each difference and the ranks on each side of it."""
    labels = _differing({label: fact.value for label, fact in facts.items()}, barrier)
    if not labels:
        return
    store: Any = barrier.store
    own = {label: facts.get(label, Fact("", "none")) for label in labels[:_MAX_LISTED]}
    store.append("agreement/reports", json.dumps([barrier.rank, socket.gethostname(), own]) + "\n")
    barrier.wait()
    with barrier.sync_errors():
        if barrier.rank == 0:
            reports = [json.loads(line) for line in store.get("agreement/reports").splitlines()]
            raise ConfigError(describe_differences(labels, reports))


def _differing(values: Mapping[str, str], barrier: StoreBarrier) -> list[str]:
    """The keys whose values are not the same on all ranks. Every rank gets the same list."""
    store: Any = barrier.store
    key, text = f"agreement/{barrier.num_waits}", json.dumps(values, sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    if store.add(f"{key}/{digest}", 1) == 1:  # one rank speaks for all that have these values
        store.append(f"{key}/distinct", f"{text}\n")
        store.add(f"{key}/count", 1)
    barrier.wait()
    if store.add(f"{key}/count", 0) == 1:
        return []
    labels = []
    if barrier.rank == 0:
        distinct = [values, *map(json.loads, store.get(f"{key}/distinct").splitlines())]
        every = dict.fromkeys(label for other in distinct for label in other)
        labels = [label for label in every if len({other.get(label) for other in distinct}) > 1]
    return list(json.loads(barrier.from_rank_0(json.dumps(labels))))


@contextmanager
def _probe_folder(save: Path | None, barrier: StoreBarrier) -> Iterator[Facts]:
    """Check with a probe file that the ranks' different --save paths lead to one shared folder."""
    name = f".probe-{uuid.uuid4().hex}"
    if save and barrier.rank == 0:
        with suppress(OSError):  # all ranks then agree, and the first write explains the error
            save.mkdir(parents=True, exist_ok=True)
            (save / name).touch()
    name = barrier.from_rank_0(name)
    try:
        if save is None:
            yield {}
        elif poll(lambda: os.path.exists(save / name), 1, _PROBE_SECONDS):  # noqa: PTH110
            yield {"the folder of --save": Fact("shared", str(save))}
        else:
            yield {"the folder of --save": Fact("own", f"{save}, which rank 0 does not see")}
    finally:
        if save and barrier.rank == 0:
            with suppress(OSError):
                (save / name).unlink()
