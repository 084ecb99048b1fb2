"""Jobs that cannot start, or whose start-up or save never ends, fail with the ranks named."""

import os
import re
import shutil
import socket
import sys
import time
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch.distributed as dist

import megatron_lite
from megatron_lite import cli
from megatron_lite.arguments.environment import read_launch
from tests.collectives import record_communication
from tests.integration.faults import Fault, free_port, meet_over_tcp
from tests.support import GOLDEN, TINY_JOB, launch, words

HOST = socket.gethostname()
slow = pytest.mark.slow


def fail(main, *flags, ranks=2):
    job = launch(TINY_JOB, *flags, ranks=ranks, main=main, check=False)
    (start,) = [match.start() for match in re.finditer(r"^error: ", job.output, re.MULTILINE)]
    assert all(job.exit_codes), job.output
    return job, job.output[start:]


@dataclass(frozen=True)
class OddRank:
    """Rank 1 has more flags, another environment, or runs a function first."""

    flags: tuple = ()
    environ: dict = field(default_factory=dict)
    first: object = None
    port: int = field(default_factory=free_port)

    def __call__(self, argv):
        meet_over_tcp(self.port)
        if read_launch().rank == 1:
            argv = [*argv, *words(*self.flags)]
            os.environ.update(self.environ)
            if self.first:
                self.first()
        log = record_communication()
        code = cli.main(argv)
        print(f"communicated {len(log)} times", flush=True)
        return code


def be_another_version():
    megatron_lite.__version__ = "99.0"


@pytest.mark.parametrize(
    ("main", "expected"),
    [
        (OddRank(("--lr 0.5",)), f"--lr: rank 1 on {HOST} has 0.5, but rank 0 on {HOST} has 0.001"),
        (OddRank(first=be_another_version), f"megatron_lite: rank 1 on {HOST} has 99.0"),
        (OddRank(environ={"WORLD_SIZE": "4"}), f"4 for rank 1 on {HOST}"),
    ],
    ids=["flag", "version", "world size"],
)
def test_ranks_that_disagree_are_refused_before_any_collective(main, expected):
    job, message = fail(main)
    assert expected in message
    assert job.exit_codes == [2, 2]
    assert job.output.count("communicated 0 times") == 2


def test_each_rank_loads_its_own_copy_of_a_checkpoint_and_of_the_data(tmp_path):
    """Rank 0's path is relative, and means nothing in the working directory of rank 1."""
    first, second = tmp_path / "0", tmp_path / "1"
    launch(TINY_JOB, "--train-iters 1 --save-interval 1 --save", first / "weights")
    shutil.copytree(first / "weights", second / "copy")
    for folder, name in ((first, "weights"), (second, "copy")):
        for suffix in (".bin", ".idx"):
            shutil.copy(GOLDEN / "data" / f"a_u16{suffix}", folder / f"{name}{suffix}")
    flags = TINY_JOB, "--save-interval 2 --exit-interval 2 --save", tmp_path / "saves"
    main = partial(from_own_folder, [(first, "weights"), (second, "copy")])
    for iterations in ([1, 2], [3, 4]):  # the second run resumes from --save
        job = launch(*flags, ranks=2, main=main)
        assert [record["iteration"] for record in job.events("train")] == iterations


def from_own_folder(places, argv):
    folder, name = places[read_launch().rank]
    os.chdir(folder)
    return cli.main([*argv, "--pretrained-checkpoint", name, "--data-path", name])


def only_some_start(port, argv):
    meet_over_tcp(port)
    os.environ["WORLD_SIZE"] = "8"
    os.environ["RANK"] = str(3 * read_launch().rank)
    return cli.main(argv)


@pytest.mark.slow
def test_every_rank_that_never_joins_is_named_once_and_early():
    limits = "--global-batch-size 16 --hang-timeout-seconds 1.5 --startup-timeout-seconds 3"
    job, message = fail(partial(only_some_start, free_port()), limits)
    assert job.output.count("warning: after 1.5 s, the job still waits for ranks 1, 2, ") == 1
    assert "ranks 1, 2, 4-7 did not join the job within 3 s" in message
    assert "--startup-timeout-seconds" in message
    assert job.exit_codes == [1, 1]


@pytest.mark.slow
def test_a_network_interface_that_gloo_cannot_use_is_explained():
    job, message = fail(
        OddRank(environ={"GLOO_SOCKET_IFNAME": "eth99"}), "--hang-timeout-seconds 8"
    )
    assert "set GLOO_SOCKET_IFNAME (now eth99; this host has " in message
    assert f"raised by rank 1 on {HOST}" in message
    assert "Traceback" not in job.output
    assert job.exit_codes == [2, 2]


def block_initialisation():
    dist.init_process_group = lambda *args, **kwargs: time.sleep(3600)


def all_block(port, argv):
    meet_over_tcp(port)
    block_initialisation()
    return cli.main(argv)


@slow
@pytest.mark.parametrize(
    ("main", "expected"),
    [
        (OddRank(first=block_initialisation), f"error: rank 1 on {HOST} at iteration 0 (connect"),
        (partial(all_block, free_port()), "error: gloo's initialisation has been blocked"),
    ],
    ids=["one rank", "all ranks"],
)
def test_a_blocked_initialisation_is_a_hang(main, expected):
    _, message = fail(main, "--hang-timeout-seconds 8")
    assert message.startswith(expected)
    assert "GLOO_SOCKET_IFNAME" in message


def count_groups(argv):
    made, new_group = [], dist.new_group

    def recorded(ranks, **options):
        made.append((len(ranks), options.get("backend")))
        return new_group(ranks, **options)

    dist.new_group = recorded
    code = cli.main(argv)
    print(f"groups: {made}", flush=True)
    return code


def test_no_group_has_a_backend_other_than_the_devices(tmp_path):
    flags = "--log-straggler --timing-log-level 1 --async-save --save-interval 2 --save"
    job = launch(TINY_JOB, flags, tmp_path, ranks=2, main=count_groups)
    assert job.output.count("groups: [(2, None)]") == 2


@pytest.mark.parametrize(
    ("rank", "ranks"), [(1, 2), pytest.param(0, 1, marks=slow), pytest.param(0, 2, marks=slow)]
)
def test_a_start_up_that_never_ends_is_named(rank, ranks):
    job, message = fail(Fault("doze", rank, "index"), "--startup-timeout-seconds 3", ranks=ranks)
    assert message.startswith(
        f"error: rank {rank} on {HOST} at iteration 0 (start-up) has not finished start-up within "
        "3 s. Suspect a file system"
    )
    assert "raise --startup-timeout-seconds" in message and "in doze" in message
    assert job.exit_codes == [1] * ranks


def with_dead_folder(argv):
    def block(event, arguments):
        if event in ("os.listdir", "os.scandir") and str(arguments[0]) in argv:
            time.sleep(3600)

    sys.addaudithook(block)
    return cli.main(argv)


@slow
def test_a_folder_that_blocks_the_reading_of_the_flags_ends_the_job(tmp_path):
    flags = "--startup-timeout-seconds 1 --use-checkpoint-args --load"
    _, message = fail(with_dead_folder, flags, tmp_path, ranks=1)
    assert f"rank 0 on {HOST} has not finished start-up within 1 s" in message


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("", 2),
        pytest.param("", 1, marks=slow),
        pytest.param("--async-save --train-iters 100000 --save-interval 100000", 2, marks=slow),
        pytest.param("--async-save --train-iters 100000 --save-interval 100000", 1, marks=slow),
    ],
)
def test_a_save_that_never_ends_is_named(tmp_path, flags, ranks):
    # With --async-save, a change of batch size causes the one save, and training goes on.
    saving = "--save-timeout-seconds 1 --save-interval 3 --rampup-batch-size 4 4 8 --save"
    status = ("--exit-status-file", tmp_path / "end")
    fault = Fault("doze", ranks - 1, "save")
    job, message = fail(fault, saving, tmp_path, *status, flags, ranks=ranks)
    assert message.startswith(f"error: rank {ranks - 1} on {HOST} at iteration")
    assert "has not finished a save within 1 s" in message and "in doze" in message
    assert job.exit_codes == [1] * ranks
    assert (tmp_path / "end").read_text() == "failed\n"


class SlowUpload:
    def on_train_start(self, step):
        time.sleep(5 * (read_launch().rank == 1))

    def on_checkpoint_saved(self, step, path):
        self.on_train_start(step)


@slow
def test_hooks_are_outside_both_limits(tmp_path):
    limits = f"--startup-timeout-seconds 4 --save-timeout-seconds 4 --hooks {__name__}:SlowUpload"
    job = launch(TINY_JOB, limits, "--save-interval 6 --save", tmp_path, ranks=2)
    assert job.records[-1]["status"] == "finished"
