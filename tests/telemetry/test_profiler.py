"""`--profile`, in a whole job."""

import json

from tests.support import TINY_JOB, launch


def test_the_profiler_traces_the_chosen_steps_of_the_chosen_ranks(tmp_path):
    flags = "--profile --use-pytorch-profiler --profile-step-start 2 --profile-step-end 4"
    job = f"{TINY_JOB} --global-batch-size 4 --profile-ranks 1"
    launch(job, flags, "--tensorboard-dir", tmp_path, ranks=2)
    (trace,) = (tmp_path / "torch_profile").iterdir()
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert trace.name == "rank-1.json"
    assert names.count("_LookUp") == 2 * 2  # of tokens and of positions, in two steps
