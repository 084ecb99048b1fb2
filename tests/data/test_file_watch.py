"""A data file that changes under a job is named, and no changed token is used."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import megatron_lite
from megatron_lite.data import indexed
from megatron_lite.data.file_watch import WatchedFile, unchanged
from megatron_lite.errors import DataError
from tests.data.sft.chats import conversations, write_rows
from tests.data.support import counting_dataset, data_config, rows_of, train, workload_of
from tests.support import TINY_JOB, launch


def overwrite(path, at=-2, keep_times=False):
    status = Path(path).stat()
    with Path(path).open("r+b") as file:
        file.seek(at, os.SEEK_END)
        file.write(b"\1\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keep_times else 1)))


def append(path):
    with Path(path).open("ab") as file:
        file.write(b"\0\0")


def replace_with(content, path):
    Path(f"{path}.new").write_bytes(content)
    Path(f"{path}.new").replace(path)


CHANGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, Path(path).stat().st_size - 2),
    "grown": append,
    "overwritten": overwrite,
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_batch_and_the_next_evaluation_name_the_file(
    change, suffix, mapped, tmp_path, monkeypatch
):
    prefix = counting_dataset(tmp_path / "data", 0, documents=80)
    config = data_config(tmp_path, prefix, split=(1, 1, 0), evaluation={"enabled": True})
    expected, _ = train(config, 1)
    monkeypatch.setattr(indexed, "_MAX_LOADED_INDEX_BYTES", 0 if mapped else 2**20)
    workload = workload_of(config)
    batches = workload.batches(0, None)
    assert rows_of(next(batches).microbatches) == expected
    CHANGES[change](prefix + suffix)
    for source in (batches, workload.valid["valid"]()):
        with pytest.raises(DataError, match=f"data{suffix} .* while it was in use"):
            next(source)


def test_a_replaced_dataset_is_still_read_as_it_was_opened(tmp_path, capsys):
    config = data_config(tmp_path, counting_dataset(tmp_path / "data", 0))
    expected, _ = train(config, 2)
    batches = workload_of(config).batches(0, None)
    rows = rows_of(next(batches).microbatches)
    wait_for_a_new_timestamp(tmp_path / "data.bin")
    counting_dataset(tmp_path / "data", 500)
    assert rows + rows_of(next(batches).microbatches) == expected
    next(batches)
    assert capsys.readouterr().err.count("data.bin was replaced") == 1


@pytest.fixture(params=[100, 2**23], ids=["small", "large"])
def path(request, tmp_path):
    (tmp_path / "file").write_bytes(bytes(request.param))
    wait_for_a_new_timestamp(tmp_path / "file")
    return str(tmp_path / "file")


def wait_for_a_new_timestamp(path):
    """File systems' clocks tick every few milliseconds."""
    probe = path.with_name("clock")
    probe.touch()
    while probe.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        probe.touch()


def test_a_new_mode_or_link_is_no_change(path, capsys):
    file = WatchedFile(path)
    Path(path).chmod(0o400)
    os.link(path, f"{path}.link")
    file.check()
    file.check_path()
    assert not capsys.readouterr().err


def test_a_touch_passes_only_where_the_contents_prove_it(path):
    file = WatchedFile(path)
    Path(path).touch()
    if file.size == 100:
        file.check()
    else:
        with pytest.raises(DataError, match="written to or touched"):
            file.check()


def test_an_edit_that_sets_the_time_back_is_seen(path):
    file = WatchedFile(path)
    overwrite(path, keep_times=True)
    with pytest.raises(DataError, match="got other contents"):
        file.check()


def test_a_change_in_the_middle_of_a_read_is_seen(path):
    file = WatchedFile(path)
    with pytest.raises(DataError, match="to 10 bytes"), unchanged([file]):
        os.truncate(path, 10)
        file.read(5, 20)


def test_a_file_that_is_opened_anew_must_stay_at_its_path(path):
    file = WatchedFile.by_path(path)
    shutil.copy2(path, f"{path}.copy")
    Path(f"{path}.copy").replace(path)
    file.check_path()
    replace_with(b"\1" * file.size, path)
    with pytest.raises(DataError, match="got other contents"):
        file.check_path()
    Path(path).unlink()
    with pytest.raises(DataError, match="was removed"):
        file.check_path()


class Truncate(megatron_lite.TrainingHooks):
    def __init__(self, path, size):
        self.path, self.size = path, size

    def on_train_step_end(self, iteration, loss, seconds):
        if iteration == 2:
            os.truncate(self.path, self.size)


def _with_hook(run, hook, argv):
    try:
        run(argv[1:], hooks=[hook])
    except megatron_lite.Error as error:
        print(error)
        return error.exit_code
    return 0


def test_a_truncated_token_file_ends_every_rank_with_a_message(tmp_path):
    prefix = counting_dataset(tmp_path / "data", 0, documents=90)
    main = partial(_with_hook, megatron_lite.pretrain, Truncate(f"{prefix}.bin", 0))
    job = launch(TINY_JOB, "--data-path", Path(prefix), ranks=2, main=main, check=False)
    assert all(code > 0 for code in job.exit_codes)
    assert "data.bin went from 1,800 to 0 bytes" in job.output


def test_a_streamed_file_that_shrinks_stops_the_run_and_a_resume_says_what_it_forgets(
    jobs, tmp_path, capsys
):
    train, valid = (write_rows(tmp_path / f"{n}.jsonl", conversations(4)) for n in ("a", "valid"))
    flags = "--data-path", train, "--valid-streaming --valid-data-path", valid, "--train-iters 3"
    flags += "--eval-interval 1 --save-interval 2 --keep-best-checkpoint --save", tmp_path / "run"
    first_row = Path(valid).read_bytes().index(b"\n") + 1
    with pytest.raises(DataError, match=rf"valid\.jsonl went from .* to {first_row} bytes"):
        jobs.run(*flags, hooks=[Truncate(valid, first_row)])
    assert (tmp_path / "run" / "iter_0000002").is_dir()
    assert "no longer counts" not in capsys.readouterr().out
    jobs.run(*flags)
    (warning,) = [
        line for line in capsys.readouterr().out.splitlines() if "no longer counts" in line
    ]
    assert str(valid) in warning
