"""Whatever a prompt or a model's output holds stays text: in the log and in pages."""

import ast
import pickle
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from megatron_lite.analysis.html_report import render_report
from megatron_lite.analysis.metrics import read_metrics
from megatron_lite.analysis.stdout import read_stdout
from megatron_lite.data.batch_text import printable
from megatron_lite.state import Progress
from megatron_lite.telemetry.generated_text import log_lines, preformatted, quoted
from megatron_lite.telemetry.tensorboard_writer import TensorBoardWriter
from tests.analysis.runs import compare, log_text, metrics_text, train_records, write_metrics

MARKUP = [
    *(
        "</pre>",
        "<script>",
        "<!--",
        "&amp;",
        "![a](b)",
        "**",
        "`",
        "```",
        "# ",
        "\n",
        "\n\n",
        "    ",
    ),
    *("\x1b[2J", "\r", "\x00", "\u202e", "\u2028", "\x85", "\\", "'", '"', "|", "1", " ", "日本"),
]
texts = st.lists(st.sampled_from(MARKUP), max_size=12).map("".join)


def record(text, iteration=10, prompt="Once"):
    return {"event": "generation", "iteration": iteration, "prompt": prompt, "text": text}


class Page(HTMLParser):
    """A page's tags, and the text of each `<pre>` as a browser shows it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.blocks, self._is_open = [], [], False
        self.feed(html)
        self.blocks = [block.removeprefix("\n") for block in self.blocks]

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._is_open = tag == "pre"
        self.blocks += [""] * self._is_open

    def handle_endtag(self, tag):
        self._is_open = False

    def handle_data(self, data):
        if self._is_open:
            self.blocks[-1] += data


def report(records):
    history = read_metrics("run", metrics_text(records).splitlines(keepends=True))
    assert not history.notes
    return Page(render_report({"run": history}))


@given(texts)
def test_the_log_quotes_a_text_on_one_line_and_loses_none_of_it(text):
    assert quoted(text).isprintable() and ast.literal_eval(quoted(text)) == text


@pytest.mark.parametrize(
    "line",
    [
        log_text(train_records(1)),
        " validation loss at iteration 3 | lm loss value: 1.0E-03 | lm loss PPL: 1.0 | ",
        " validation set books | step 3 | loss 0.1 | ",
        "[Rank 0] (after 3 iterations) memory (MB) | allocated: 1 | max allocated: 9 | ",
        "| goodput 99% | peak memory 9 GiB",
        "MxEtpt/Rnk: 9.0TF/0",
        "  successfully loaded checkpoint from x at iteration 1",
        "  world_size ........ 64",
        "megatron_lite 0.1.0",
        "running on CPU, one process; kernels: local",
    ],
)
def test_a_text_cannot_pass_for_a_line_of_the_log(line):
    def read(inserted):
        records = train_records(6, interval=2)
        log = log_text(records[:2]) + inserted + "\n" + log_text(records[2:])
        return pickle.dumps(read_stdout("log", log.splitlines()))

    logged = log_lines(record(line, prompt=f"\n{line}\n"), "stop", 1, 1)
    assert read(logged) == read("") != read(line)
    assert "lm loss:" not in logged


@settings(max_examples=50)
@given(texts)
@example("\n</pre>\n\n<img src=x>**bold**")
def test_tensorboards_markdown_shows_it_as_it_is(text):
    page = Page(markdown_to_safe_html(f"Prompt\n\n{preformatted(text)}\n\nText"))
    assert (page.tags, page.blocks) == (["p", "pre", "p"], [printable(text)])


def test_tensorboard_purges_a_text_whatever_it_says(tmp_path):
    for start, steps in ((Progress(), (2, 4)), (Progress(iteration=2, consumed_samples=16), ())):
        writer = TensorBoardWriter(str(tmp_path), start, resumed=start.iteration > 0)
        for step in steps:
            writer.write_generations([("loss vs samples", "text")], step)
        writer.close()
    board = EventAccumulator(str(tmp_path))
    board.Reload()
    assert [event.step for event in board.Tensors("generation/1")] == [2]


@settings(max_examples=20)
@given(texts, texts)
def test_the_report_shows_it_as_it_is(prompt, text):
    page = report([*train_records(2), record(text, prompt=prompt)])
    assert page.blocks == [printable(prompt), printable(text)]
    assert page.tags == report([*train_records(2), record("text")]).tags


def test_the_report_has_the_latest_text_first_and_none_that_a_rerun_replaced():
    first = [*train_records(4), record("a", 4), *train_records(8, first=4), record("lost", 8)]
    assert report([*first, *train_records(6, first=4), record("b", 6)]).blocks == ["Once", "b", "a"]


def test_the_report_of_a_long_run_samples_its_texts():
    records = [record(str(i), i, prompt=str(p)) for i in range(100) for p in range(60)]
    blocks = report([*train_records(2), *records]).blocks
    assert len(blocks) == 50 * 21 and (blocks[1], blocks[20]) == ("99", "0")


def test_runs_compare_as_if_there_were_no_texts(tmp_path, capsys):
    records = train_records()
    plain = write_metrics(tmp_path / "a.jsonl", records)
    texts = write_metrics(tmp_path / "b.jsonl", [record("a", 0), *records, record("b", 20)])
    assert compare(plain, texts) == 0 and "warning" not in capsys.readouterr().out
