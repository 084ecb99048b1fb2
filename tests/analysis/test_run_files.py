import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.analysis import run_files
from megatron_lite.analysis.check import Tolerances
from megatron_lite.analysis.check_output import format_junit, format_table
from megatron_lite.analysis.comparison import compare_runs
from megatron_lite.analysis.golden import golden_text
from megatron_lite.analysis.html_report import render_report
from megatron_lite.analysis.run_files import read_history
from megatron_lite.errors import DataError
from tests.analysis.runs import LOGS, log_text, metrics_text, train_records, write_tensorboard

OLD_LOG = "\n".join(LOGS["iteration"]["lines_old"] + LOGS["validation"]["lines"]) + "\n"
NEW_STAMP = "2026-01-02 03:04:05.678901"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "run"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_history(path)

    return read


def windows(series):
    return [(point.start, point.end) for point in series.points]


def test_old_megatron_log(read):
    history = read(OLD_LOG)
    assert history.loss.points == [(0, 2, 10.715), (2, 4, 10.16), (4, 6, 9.235001)]
    assert [point.value for point in history.tflops.points] == [17.3, 74.4, 71.6]
    assert [point.value for point in history.step_seconds.points] == [1.075, 0.25, 0.26]
    assert history.evaluations["valid"].points == [(50, 50, 7.654321), (100, 100, 7.654321)]
    assert history.evaluations["test"].points == [(100, 100, 7.654321)]


def test_new_megatrons_second_line_covers_the_first_iteration_again(read):
    history = read("\n".join(LOGS["iteration"]["lines"]))
    assert history.loss.points == [(0, 1, 10.9), (0, 2, 10.715), (2, 4, 10.16), (4, 6, 9.235001)]


@pytest.mark.parametrize(
    ("iterations", "expected"),
    [
        ([1, 10], [(0, 1), (0, 10)]),
        ([1, 10, 20, 30], [(0, 1), (0, 10), (10, 20), (20, 30)]),
        ([10, 20, 23], [(0, 10), (10, 20), (20, 23)]),
        ([10, 13], [(0, 10), (10, 13)]),
        ([500, 510, 520], [(490, 500), (500, 510), (510, 520)]),
        ([1, 2, 3], [(0, 1), (2, 3)]),
    ],
)
def test_the_window_behind_each_line_is_worked_out(read, iterations, expected):
    records = [record for record in train_records(520) if record["iteration"] in iterations]
    assert windows(read(log_text(records, NEW_STAMP)).loss) == expected


def test_our_own_second_line_stands_for_itself(read):
    text = "megatron_lite 1.0\n" + log_text(train_records(3), NEW_STAMP)
    assert windows(read(text).loss) == [(0, 1), (1, 2), (2, 3)]


def test_a_resumed_log_replaces_the_iterations_that_it_repeats(read):
    resumed = "  successfully loaded checkpoint from ckpt [ t 1/1, p 1/1 ] at iteration 6\n"
    again = train_records(12, interval=4, loss=lambda _: 1.0, first=4)
    history = read(log_text(train_records(16, interval=4)) + resumed + log_text(again))
    assert windows(history.loss) == [(0, 4), (6, 8), (8, 12)]
    assert history.loss.points[-1].value == 1.0
    assert 8 in history.breaks


@pytest.mark.parametrize("prefix", ["[default7]:", " 7: ", "[rank7]:", "node2: ", "\x1b[36m"])
def test_a_launchers_prefix_changes_nothing(read, prefix):
    labelled = "".join(prefix + line for line in OLD_LOG.splitlines(keepends=True))
    assert read(labelled).loss.points == read(OLD_LOG).loss.points


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "pasted from a page": lambda text: text.replace(" ", "\xa0"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "\n\n"),
    "no last newline": lambda text: text.rstrip("\n"),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("kind", ["log", "metrics", "golden"])
def test_a_file_as_people_save_it_reads_the_same(read, kind, form):
    metrics = metrics_text(train_records())
    text = {"log": OLD_LOG, "metrics": metrics, "golden": golden_text(read(metrics))}[kind]
    clean, saved = read(text), read(SAVED_AS[form](text))
    assert (saved.loss.points, saved.tflops.points) == (clean.loss.points, clean.tflops.points)


def test_stray_bytes_and_progress_bars_in_a_log_are_passed_over(read):
    noisy = b"{'lr': 1}\n\xff\xc0 caf\xe9\n 50%|##\r" + OLD_LOG.encode()
    assert read(noisy).loss.points == read(OLD_LOG).loss.points


@pytest.mark.parametrize("text", [metrics_text(train_records(3)), log_text(train_records(3))])
def test_a_last_line_cut_short_is_left_out(read, text):
    assert windows(read(text[:-65]).loss) == [(0, 1), (1, 2)]


def test_a_damaged_record_is_named_by_its_line(read):
    with pytest.raises(DataError, match=r"run:4: this is not JSON"):
        read(metrics_text(train_records(3)) + "oops\n" + metrics_text(train_records(3)))


def test_a_loss_that_megatron_leaves_out_is_not_a_number(read):
    history = read(OLD_LOG.replace("lm loss: 1.016000E+01 | ", ""))
    assert math.isnan(history.loss.points[1].value)


def test_golden_values_keep_every_digit_and_window(read):
    run = read(metrics_text(train_records(20, interval=5)))
    recorded = read(golden_text(run))
    assert (recorded.loss.points, recorded.tflops.points) == (run.loss.points, run.tflops.points)


def test_megatrons_mark_for_a_missing_golden_value_is_no_loss(read):
    text = json.dumps({"lm loss": {"values": {"1": 10.8, "5": "nan", "10": 9.5}}})
    assert read(text).loss.known == [(0, 1, 10.8), (9, 10, 9.5)]
    never_logged = text[:-1] + ', "iteration-time": {"values": {"1": "nan", "5": "nan"}}}'
    assert not read(never_logged).step_seconds.points


def test_a_purge_step_voids_what_other_writers_logged_from_there_on(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    write_tensorboard(tmp_path, train_records(6))
    SummaryWriter(tmp_path, purge_step=3).close()
    history = read_history(tmp_path)
    assert windows(history.loss) == windows(history.tflops) == [(0, 1), (1, 2)]


def test_tensorboard_is_found_below_a_folder_unless_that_holds_two_runs(tmp_path):
    write_tensorboard(tmp_path / "a" / "tensorboard", train_records(3))
    assert windows(read_history(tmp_path).loss) == [(0, 1), (1, 2), (2, 3)]
    write_tensorboard(tmp_path / "b", train_records(3))
    with pytest.raises(DataError, match="several runs"):
        read_history(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no loss"),
        ("just some text\n", "holds no loss"),
        (gzip.compress(OLD_LOG.encode())[:-20], "cannot read"),
        ('{"lm loss": {"values": ' + "[" * 100_000, "not a file of golden values"),
        ('{"event": "train", "iteration": ' + "[" * 100_000 + "\n", "not JSON"),
        ('{"event": "train", "iteration": "x"}\n', '"iteration" is not a whole number'),
    ],
    ids=["empty", "prose", "cut gzip", "deep golden", "deep record", "bad iteration"],
)
def test_what_cannot_be_read_is_refused_by_name(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_an_endless_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(run_files, "MAX_LINE_LENGTH", 1000)
    with pytest.raises(DataError, match="over 1,000 characters"):
        read("x" * 2000)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
NUMBERS = st.integers(0, 9) | st.floats() | VALUES


def objects(keys, **required):
    return st.fixed_dictionaries(required, optional=dict.fromkeys(keys.split(), NUMBERS))


RANKS = st.lists(objects("host compute_s wait_s data_s etpt", rank=st.integers(0, 3)), max_size=3)
RECORDS = objects(
    "loss steps seconds tflops_per_gpu tokens_per_s mfu dataset wall_s train_s consumed_samples "
    "flops tokens loss_tokens world_size vocab_row_flops nan_steps grad_norm peak_memory_bytes",
    event=st.sampled_from(["train", "train", "eval", "straggler", "summary", "start", "other"]),
    iteration=st.integers(0, 9),
    ranks=RANKS,
    findings=st.lists(objects("cause ranks lost_fraction advice"), max_size=2),
)
GOLDEN_FILES = st.dictionaries(
    st.sampled_from(["lm loss", "throughput", "iteration-time", "lm loss test", "flops"]),
    objects(
        "start_step step_interval averaged_over written_by read_from",
        values=st.dictionaries(st.integers(-1, 9), NUMBERS) | VALUES,
    ),
)


@st.composite
def damaged_logs(draw):
    lines = LOGS["iteration"]["lines"] + LOGS["validation"]["lines"] + LOGS["straggler"]["lines"]
    text = "\n".join(draw(st.lists(st.sampled_from(lines), max_size=8)))
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + draw(st.text("0123456789E-.|:\n naif"))
            + text[at + draw(st.integers(0, 9)) :]
        )
    return text


@settings(max_examples=200)
@given(
    st.lists(RECORDS, max_size=6).map(metrics_text)
    | GOLDEN_FILES.map(json.dumps)
    | damaged_logs()
    | st.binary(max_size=40)
)
def test_any_file_gives_a_result_or_a_named_error(read, content):
    try:
        history = read(content)
    except DataError as error:
        assert "run" in str(error)
        return
    optional = Tolerances(grad_norm_rtol=0, memory_rtol=0, stall_rtol=0)
    checks = compare_runs(history, history, optional)
    failed = [c for c in checks if c.outcome.value == "FAIL" and c.name not in ("drift", "length")]
    assert all("not finite" in check.detail for check in failed)
    assert format_table(checks) and format_junit(checks, "run") and render_report({"run": history})


@pytest.mark.parametrize("rest", ['{"event": "train", "iteration": 1}\n', '{\n"lm loss": {}}\n'])
def test_a_title_above_json_is_named(read, rest):
    with pytest.raises(DataError, match=r"run:2: this line is not like the JSON"):
        read(f"\n// recorded on Monday\n{rest}")
