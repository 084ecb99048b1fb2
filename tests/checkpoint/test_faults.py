"""Kills, full disks and damaged files: the newest whole checkpoint is used, or the run stops."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron_lite import cli
from megatron_lite.checkpoint import durable_io
from tests.checkpoint.models import PLAN
from tests.checkpoint.support import (
    DROPOUT,
    TRACKER,
    assert_identical,
    copied,
    flip_byte,
    iteration,
    refusal,
    saved,
    train,
    write_manifest,
)
from tests.support import launch

SAME_RUN = (DROPOUT, "--use-distributed-optimizer")
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fsync", "bytes"}


@pytest.fixture
def at_four(folder):
    shutil.rmtree(iteration(folder, 6))
    (folder / TRACKER).write_text("4")
    return folder


def killing(victim, point, argv):
    """Kill -9 a rank before its n-th file operation of a save, and its peer as a launcher does."""
    pids, calls, points = [None, None], count(), count()
    dist.all_gather_object(pids, os.getpid())
    folder, armed = argv[argv.index("--save") + 1], False
    fsync, bytes_of = os.fsync, durable_io.bytes_of

    def watch(event, arguments):
        nonlocal armed
        if event not in FILE_EVENTS or (event == "open" and folder not in str(arguments[0])):
            return
        armed = armed or ".partial" in str(arguments[0])
        if armed and next(points) == point:
            os.kill(pids[1 - victim], signal.SIGKILL)
            os.kill(pids[victim], signal.SIGKILL)

    def watched_fsync(descriptor):
        watch("fsync", [descriptor])
        fsync(descriptor)

    def watched_bytes(tensor):
        if next(calls) % 15 == 1:  # with the file part written
            watch("bytes", [None])
        return bytes_of(tensor)

    if dist.get_rank() == victim:
        os.fsync, durable_io.bytes_of = watched_fsync, watched_bytes
        sys.addaudithook(watch)
    return cli.main(argv)


def kill_and_resume(unbroken, folder, victim, point, flags):
    """Whether the kill came before the save's end. The rest of the run must be the unbroken one."""
    flags = (*SAME_RUN, "--keep-last-checkpoints 2", flags)
    job = train(folder, *flags, ranks=2, main=partial(killing, victim, point), check=False)
    if job.exit_codes == [0, 0]:
        return False
    assert job.exit_codes[victim] == -signal.SIGKILL
    newest = saved(folder)[-1]
    resumed = train(folder, *flags, ranks=2)
    assert f"] at iteration {newest}\n" in resumed.output
    assert "WARNING" not in resumed.output
    assert resumed.losses == unbroken[1].losses[newest:]
    assert_identical(iteration(folder, 6), iteration(unbroken[0], 6))
    assert (folder / TRACKER).read_text() == "6"
    assert not list(folder.glob(".*"))
    return True


@pytest.mark.parametrize(("victim", "point", "flags"), [(1, 3, "--async-save"), (0, 12, "")])
def test_a_rank_killed_in_a_save_loses_nothing(unbroken, at_four, victim, point, flags):
    assert kill_and_resume(unbroken, at_four, victim, point, flags)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "flags", "least"), [(0, "", 20), (1, "--async-save", 4)])
def test_a_kill_at_every_point_of_a_save(unbroken, at_four, tmp_path, victim, flags, least):
    point = 0
    while kill_and_resume(unbroken, copied(at_four, tmp_path / str(point)), victim, point, flags):
        point += 1
    assert point >= least


def with_full_disk(name, argv):
    def redirect(event, arguments):
        writing = event == "open" and "w" in str(arguments[1])
        if writing and (path := Path(str(arguments[0]))).name == name:
            path.symlink_to("/dev/full")

    sys.addaudithook(redirect)
    return cli.main(argv)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("rank_00001.safetensors", ""),
        ("rank_00001.safetensors", "--async-save"),
        (f".{TRACKER}.next", "--async-save"),
    ],
)
def test_a_full_disk_stops_every_rank_and_spares_the_last_checkpoint(at_four, name, flags):
    flags = (*SAME_RUN, flags, "--keep-last-checkpoints 1")
    job = train(at_four, *flags, ranks=2, main=partial(with_full_disk, name), check=False)
    assert f"{name}: No space left on device" in refusal(job, code=1)
    assert saved(at_four) == [2, 4]
    assert not list(at_four.glob("*.partial"))
    assert len(train(at_four, *flags).losses) == 2


def test_a_folder_that_cannot_be_written_is_found_before_training(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    job = train(tmp_path / "link" / "run", check=False)
    assert f"cannot write to {tmp_path / 'link' / 'run'}" in refusal(job, code=1)
    assert not job.losses


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.parametrize(
    ("name", "damage", "ranks", "cause"),
    [
        ("rank_00001.safetensors", flip_byte, 2, "damaged: a checksum of"),
        ("rank_00000.safetensors", partial(flip_byte, position=30), 1, "its header"),
        ("rank_00001.safetensors", truncate, 1, "truncated"),
        ("rank_00001.safetensors", Path.unlink, 2, "No such file"),
        ("index.json", flip_byte, 1, "damaged"),
        ("checkpoint.json", flip_byte, 1, "damaged"),
        ("checkpoint.json", Path.unlink, 1, "No such file"),
    ],
)
def test_damage_is_named_and_the_checkpoint_before_is_used(
    unbroken, folder, name, damage, ranks, cause
):
    damage(iteration(folder, 6) / name)
    job = train(folder, *SAME_RUN, ranks=ranks)
    warning = job.output[job.output.index("WARNING") :].partition("successfully")[0]
    assert str(iteration(folder, 6) / name) in warning
    assert cause in warning
    assert f"falling back to {iteration(folder, 4)}" in warning
    assert len(job.losses) == 2
    if ranks == 2:
        assert_identical(iteration(folder, 6), iteration(unbroken[0], 6))


@pytest.mark.parametrize("text", [None, "", "six", "8"])
def test_a_lost_tracker_is_announced_and_loses_nothing(folder, text):
    (folder / TRACKER).unlink()
    if text is not None:
        (folder / TRACKER).write_text(text)
    output = train(folder).output
    assert f"WARNING: {folder / TRACKER} is missing, damaged" in output
    assert "] at iteration 6\n" in output


def test_with_no_whole_checkpoint_the_run_stops(folder):
    for number in (2, 4, 6):
        flip_byte(iteration(folder, number) / "rank_00001.safetensors")
    job = train(folder, *SAME_RUN, ranks=2, check=False)
    assert f"{folder} has no whole checkpoint" in refusal(job, code=1)
    for number in (2, 4, 6):
        shutil.rmtree(iteration(folder, number))
    assert "names a checkpoint that is not there" in refusal(train(folder, check=False), code=1)


def test_a_step_that_was_asked_for_has_no_fallback(folder):
    flip_byte(iteration(folder, 4) / "index.json")
    assert "index.json is damaged" in refusal(train(folder, "--ckpt-step 4", check=False), code=1)


def test_a_damaged_tokenizer_file_is_named(tmp_path):
    folder = copied(Path(__file__).parent / "version_1", tmp_path)
    flip_byte(iteration(folder, 3) / "tokenizer" / "vocab.json")
    job = launch("--pretrained-checkpoint", folder, PLAN, check=False)
    assert "vocab.json is damaged" in refusal(job, code=1)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"format_version": 1', '"format_version": 99', "format version 99"),
        ('"num_layers": 2', '"num_layers": 2, "num_towers": 8', "num_towers"),
        ('"LayerNorm"', '"DyT"', "normalization"),
        ('"run_id"', '"identity"', "run_id"),
    ],
)
def test_a_whole_manifest_that_is_not_understood_has_no_fallback(folder, old, new, named):
    newest = iteration(folder, 6)
    value = json.loads((newest / "checkpoint.json").read_text().replace(old, new))
    del value["sha256"]
    write_manifest(newest, value)
    job = train(folder, check=False)
    assert named in refusal(job)
    assert "written by a newer version of megatron_lite; upgrade" in refusal(job)
    assert "falling back" not in job.output
