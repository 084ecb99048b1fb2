"""Tiny jobs with extensions, in this process or on real ranks."""

import json
import runpy
import sys
from dataclasses import dataclass
from itertools import count

import megatron_lite
from tests.support import GOLDEN, ROOT, TINY_JOB, Job, words

TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
CP2, SP = "--context-parallel-size 2", "--sequence-parallel"
ZERO1, ZERO3 = "--use-distributed-optimizer", "--use-megatron-fsdp"

_WORDS = words(TINY_JOB)
_DATA = ("--split", "70,25,5", "--data-path", str(GOLDEN / "data" / "a_u16"))
WITHOUT_DATA = " ".join(word for word in _WORDS if word not in _DATA)


class Runs:
    """Runs `pretrain` in this process. `result` is the last one's."""

    def __init__(self, folder):
        self.folder, self._numbers, self.result = folder, count(), None

    def __call__(self, *flags, base=TINY_JOB, **extensions):
        metrics = self.folder / f"metrics-{next(self._numbers)}.jsonl"
        own = ("--data-cache-path", self.folder / "cache", "--metrics-file", metrics)
        self.result = megatron_lite.pretrain(words(base, *flags, *own), **extensions)
        return Job([0], "", [json.loads(line) for line in metrics.read_text().splitlines()])

    @property
    def saves(self):
        return ("--save-interval 3 --save", self.folder / "saves")

    @property
    def resumes(self):
        return ("--ckpt-step 3 --load", self.folder / "saves")


@dataclass(frozen=True)
class Script:
    """A `main` for `launch`, that runs an example as `python examples/NAME FIRST... FLAGS` does."""

    name: str
    first: tuple = ()

    def __call__(self, argv):
        path = str(ROOT / "examples" / self.name)
        sys.argv = [path, *map(str, self.first), *argv[1:]]
        runpy.run_path(path, run_name="__main__")
