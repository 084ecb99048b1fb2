"""`--manual-gc`, in a whole job."""

import gc
import sys

import pytest

from megatron_lite import TrainingHooks, api
from tests.support import TINY_JOB, launch


class Collections(TrainingHooks):
    """Prints the steps after which garbage was collected."""

    def on_train_start(self, step):
        self.step, self.seen = step, set()
        gc.callbacks.append(lambda phase, info: self.seen.add(self.step))

    def on_train_step_end(self, step, loss, step_time=0.0):
        self.step, self.litter = step, [[] for _ in range(5000)]

    def on_train_end(self, step, status):
        sys.stdout.write(f"collected after {sorted(self.seen)}\n")


def with_collections_seen(argv):
    api.pretrain(argv[1:], hooks=[Collections()])
    assert gc.isenabled()


@pytest.mark.parametrize(("flag", "expected"), [("", [3, 4, 6]), ("--no-manual-gc-eval", [4])])
def test_manual_garbage_collection_runs_at_the_same_steps_on_all_ranks(flag, expected):
    flags = f"--manual-gc --manual-gc-interval 4 --eval-iters 1 --eval-interval 3 {flag}"
    job = launch(TINY_JOB, flags, ranks=2, main=with_collections_seen)
    assert job.output.count(f"collected after {expected}\n") == 2
