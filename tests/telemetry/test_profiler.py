"""`--profile`, in a whole job."""

import json

import torch

from megatron_lite import TrainingHooks, api
from tests.support import TINY_JOB, launch


class MarkSteps(TrainingHooks):
    def on_train_step_end(self, step, loss, step_time=0.0):
        with torch.profiler.record_function(f"end of step {step}"):
            pass


def with_marked_steps(argv):
    api.pretrain(argv[1:], hooks=[MarkSteps()])


def test_the_profiler_traces_the_chosen_steps_of_the_chosen_ranks(tmp_path):
    flags = "--profile --use-pytorch-profiler --profile-step-start 2 --profile-step-end 4"
    job = f"{TINY_JOB} --global-batch-size 4 --profile-ranks 1"
    launch(job, flags, "--tensorboard-dir", tmp_path, ranks=2, main=with_marked_steps)
    (trace,) = (tmp_path / "torch_profile").iterdir()
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert trace.name == "rank-1.json"
    assert {name for name in names if "end of step" in name} == {"end of step 3", "end of step 4"}
    assert any(name.startswith("aten::") for name in names)
