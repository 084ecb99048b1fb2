"""What a whole job prints, on a terminal and redirected."""

import os
import pty
import re
import termios
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial

import pytest

from megatron_lite import cli, pretrain
from megatron_lite.analysis.stdout import read_stdout
from megatron_lite.errors import UserError
from megatron_lite.telemetry.listing import argument_listing, flag_listing
from tests.data.sft.chats import conversations, write_rows
from tests.support import TINY_JOB, launch, words

LISTED = "\n  hidden_size ....."


def on_a_terminal(argv, path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    if not os.fork():  # the screen, which keeps what it is shown until the job has gone
        os.close(terminal)
        with path.open("wb", buffering=0) as file, suppress(OSError):
            while text := os.read(screen, 65536):
                file.write(text)
        os._exit(0)
    with os.fdopen(terminal, "w") as stream, redirect_stdout(stream), redirect_stderr(stream):
        code = cli.main(argv)
    os.wait()
    return code


def shown_on_a_terminal(tmp_path, *flags):
    launch(TINY_JOB, *flags, main=partial(on_a_terminal, path=tmp_path / "screen"))
    return (tmp_path / "screen").read_bytes().decode()


@pytest.mark.slow
def test_a_terminal_gets_a_short_opening_and_a_bar(tmp_path):
    shown = shown_on_a_terminal(tmp_path, "--seed 1234")
    assert re.search(r"5/6 \[\d\d:\d\d<.* tokens/s", shown) and shown.count("| lm loss: ") == 6
    assert "progress:" not in shown and "\rfinished in" in shown.replace("\n", "\r")
    opening = shown.partition("[before the start")[0]
    assert opening.count("\n") < 20 and LISTED not in shown
    for part in ("running on CPU", "model: ", "train data: ", "flags: --num-layers 2"):
        assert part in opening
    assert "--lr 0.001" in opening and "--seed" not in opening


def test_a_log_gets_megatrons_listing_and_a_progress_line_that_parsers_pass_over():
    job = launch(TINY_JOB)
    assert LISTED in job.output and not re.search(r"\d/6 \[|flags:", job.output)
    progress = re.findall(r"^progress: .*", job.output, re.MULTILINE)
    assert len(progress) == 6
    assert not re.search(r"iteration|loss|elapsed|throughput|samples|\|", "".join(progress))
    history = read_stdout("log", job.output.splitlines())
    assert [point.value for point in history.loss.points] == pytest.approx(job.losses)
    assert (history.world_size, history.is_stale) == (1, False)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "listed", "opened"), [(10, True, True), (30, False, False)])
def test_the_logging_level_applies_on_a_terminal_too(tmp_path, level, listed, opened):
    shown = shown_on_a_terminal(tmp_path, f"--logging-level {level}")
    assert (LISTED in shown, "running on" in shown, "flags:" in shown) == (listed, opened, False)


@pytest.mark.slow
def test_a_quiet_log_keeps_results_and_warnings_and_reads_the_same(tmp_path):
    flags = "--logging-level 30 --eval-iters 1 --eval-interval 3 --num-query-groups 2 --load"
    job = launch(TINY_JOB, flags, tmp_path)
    kept = r"WARNING: --load|--num-query-groups has no effect|---| \[.*\] iteration| validation"
    others = [line for line in job.output.splitlines() if not re.match(kept, line)]
    assert [line.split()[0] for line in others] == ["[before", "[after", "finished"]
    assert "WARNING: --load" in job.output and "has no effect" in job.output
    history = read_stdout("log", job.output.splitlines())
    losses = [history.loss.get(iteration).value for iteration in range(1, 7)]
    assert losses == pytest.approx(job.losses) and not history.is_stale
    killed = job.output.partition(" iteration ")[0]  # a second run, appended to the same log
    assert read_stdout("log", (job.output + killed).splitlines()).is_stale


@pytest.mark.slow
@pytest.mark.parametrize(("length", "warns"), [(32, True), (1024, False)])
def test_a_quiet_fine_tune_says_when_rows_are_cut(jobs, tmp_path, capsys, length, warns):
    write_rows(rows := tmp_path / "rows.jsonl", conversations(20))
    jobs.run("--data-path", rows, f"--seq-length {length} --train-iters 1 --logging-level 30")
    assert ("rows cut to" in capsys.readouterr().out) == warns


@pytest.mark.slow
def test_a_quiet_run_says_that_a_validation_set_is_ignored(tmp_path, capsys):
    flags = "--train-iters 1 --eval-iters 0 --logging-level 30 --data-cache-path"
    pretrain(words(TINY_JOB, flags, tmp_path), valid_sets={"mine": [[1, 2, 3]]})
    assert "valid_sets has no effect" in capsys.readouterr().out


MISTAKES = [
    "--data-path {missing}",
    "--tokenizer-type SentencePieceTokenizer --tokenizer-model {missing}",
    "--pretrained-checkpoint {missing}",
    "--load {missing} --exit-on-missing-checkpoint",
    "--save {unwritable} --save-interval 2",
    "--metrics-file {unwritable}",
    "--tensorboard-dir {unwritable}",
    "--exit-status-file {unwritable}",
    "--eval-prompts {missing}",
    "--hooks no_such_module:Hooks",
]


def mistake_in(tmp_path, flags):
    (tmp_path / "file").touch()
    return flags.format(missing=tmp_path / "missing", unwritable=tmp_path / "file" / "inside")


@pytest.mark.parametrize("flags", MISTAKES)
def test_a_mistake_comes_before_any_listing(flags, tmp_path, capsys):
    with pytest.raises(UserError, match=r"missing|inside|no_such_module"):
        pretrain(words(TINY_JOB, "--data-cache-path", tmp_path, mistake_in(tmp_path, flags)))
    assert len(capsys.readouterr().out.splitlines()) < 8


@pytest.mark.slow
@pytest.mark.parametrize("flags", [MISTAKES[0], MISTAKES[4], MISTAKES[5]])
def test_a_mistake_comes_before_any_listing_on_two_ranks(flags, tmp_path):
    job = launch(TINY_JOB, mistake_in(tmp_path, flags), ranks=2, check=False)
    assert job.exit_codes == [2, 2] and job.output.count("error: ") == 1
    assert LISTED not in job.output


def test_the_listing_is_in_megatrons_form():
    listing = argument_listing({"swiglu": False, "ffn_hidden_size": 384})
    assert listing == f"  ffn_hidden_size {'.' * 33} 384\n  swiglu {'.' * 42} False"


def test_flags_wrap_whole_and_stay_text():
    flags = ["--lr 0.1", "--save my\x1b[2Jrun", "--data-path " + "a " * 5000, "--swiglu"]
    lines = flag_listing(flags, 30).splitlines()
    assert lines[:2] == ["flags: --lr 0.1", "  --save my\\x1b[2Jrun"] and lines[3] == "  --swiglu"
    assert len(lines[2]) == 162 and lines[2].endswith("...")
