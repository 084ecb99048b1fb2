from html.parser import HTMLParser

import pytest

from megatron_lite import cli
from tests.analysis.runs import LOGS, train_records, write_metrics
from tests.support import words


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.size, self.elements, self.texts = len(html), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


@pytest.fixture
def report(tmp_path):
    def report(*runs):
        assert cli.main(words("report", *runs, "--output", tmp_path / "run.html")) == 0
        return Page((tmp_path / "run.html").read_text(encoding="utf-8"))

    return report


def straggler_record(iteration, ranks, slow, host="node", advice="Check or exclude it."):
    rows = [
        {"rank": rank, "host": f"{host}{rank // 8}", "flops": 1e15, "data_s": 0.0, "etpt": 1.0}
        | ({"compute_s": 2.0, "wait_s": 0.0} if rank == slow else {"compute_s": 1.0, "wait_s": 1.0})
        for rank in range(ranks)
    ]
    finding = {"cause": "slow_device", "ranks": [slow], "lost_fraction": 0.5, "advice": advice}
    finding["evidence"] = f"{host} is 2x slower"
    return {"event": "straggler", "iteration": iteration, "ranks": rows, "findings": [finding]}


def whole_run(text="x"):
    times = {"wall_s": 100, "startup_s": 10, "train_s": 75, "eval_s": 9, "checkpoint_s": 6}
    return [
        *train_records(),
        {"event": "eval", "iteration": 20, "split": "valid", "dataset": text, "loss": 3.25},
        straggler_record(10, 4, slow=2, host=text, advice=text),
        straggler_record(20, 4, slow=2, host=text, advice=text),
        {"event": "summary", "status": "finished", **times},
    ]


def test_the_page_shows_the_runs_figures(report, tmp_path):
    page = report(write_metrics(tmp_path / "a.jsonl", whole_run()))
    for text in (
        *("Training loss", "Validation loss", "TFLOP/s per GPU", "Tokens/s", "finished", "100k"),
        *("75.0%", "evaluation 9% (9.0 s)", "waiting on peers 38%", "iteration 20: 3.25"),
        *("rank 2 (x0), iteration 20: 2.00x", "slow device", "10 to 20", "50%"),
        "x is 2x slower",
    ):
        assert text in page.texts
    heat = [cell["style"] for cell in page.all("rect")]
    assert heat == ["--heat:0%", "--heat:0%", "--heat:100%", "--heat:0%"] * 2


def test_a_heavy_stage_that_keeps_pace_is_pale_and_an_idle_rank_is_blank(report, tmp_path):
    record = straggler_record(20, 4, slow=2)
    record["ranks"][2]["flops"] *= 2
    record["ranks"][3]["flops"] = 0
    page = report(write_metrics(tmp_path / "a.jsonl", [*train_records(), record]))
    assert [cell["style"] for cell in page.all("rect")] == ["--heat:0%"] * 3


def staged_record(iteration, seconds, ranks_per_stage):
    record = straggler_record(iteration, len(seconds), slow=0)
    for row, compute_s in zip(record["ranks"], seconds, strict=True):
        row.update(stage=row["rank"] // ranks_per_stage, compute_s=compute_s)
    return record


def test_a_rank_is_compared_with_its_own_stage(report, tmp_path):
    record = staged_record(20, [1, 1, 1, 2, 2.5, 2], ranks_per_stage=3)
    page = report(write_metrics(tmp_path / "a.jsonl", [*train_records(), record]))
    heat = [cell["style"].removeprefix("--heat:") for cell in page.all("rect")]
    assert heat == ["0%", "0%", "0%", "0%", "50%", "0%"] and "stage 1, rank 4" in page.texts


def test_a_rank_that_is_alone_in_its_stage_is_compared_with_its_own_past(report, tmp_path):
    records = [staged_record(at, [1, time], 1) for at, time in ((5, 3), (10, 6), (15, 3))]
    page = report(write_metrics(tmp_path / "a.jsonl", [*train_records(), *records]))
    assert [cell["style"] != "--heat:0%" for cell in page.all("rect")] == [0, 0, 0, 1, 0, 0]
    assert "as the rank's own median, or less" in page.texts


def test_the_rate_the_norm_and_unknown_metrics_get_curves(report, tmp_path):
    own = {"lr": 0.125, "<b>entropy": 7.5, "name": "text", "flag": True, "rows": [1], "gap": None}
    records = [record | own if "loss" in record else record for record in whole_run()]
    page = report(write_metrics(tmp_path / "a.jsonl", records))
    assert [chart["aria-label"] for chart in page.all("svg")][:-1] == [
        *("Training loss", "Validation loss", "Learning rate", "Gradient norm"),
        *("TFLOP/s per GPU", "Tokens/s", "<b>entropy"),
    ]
    assert {"iteration 20: 0.125", "iteration 20: 7.5"} <= set(page.texts)


def test_an_axis_has_one_notation_and_a_norm_that_is_not_computed_has_no_chart(report, tmp_path):
    records = [record | {"lr": 2e-4, "grad_norm": 0.0} for record in train_records()]
    texts = set(report(write_metrics(tmp_path / "a.jsonl", records)).texts)
    assert {"5e-5", "1e-4", "1.5e-4", "2e-4"} <= texts and "Gradient norm" not in texts


def test_too_many_metrics_are_left_out_with_a_note(report, tmp_path):
    records = [record | {f"m{n}": n for n in range(500)} for record in train_records()]
    page = report(write_metrics(tmp_path / "a.jsonl", records))
    assert len(page.all("svg")) < 40 and any("more metrics" in text for text in page.texts)


def test_users_text_stays_text_and_nothing_is_fetched(report, tmp_path):
    text = "</title></svg><script>alert(1)</script><img src=x> & 'é\""
    page = report(write_metrics(tmp_path / "<img src=y>.jsonl", whole_run(text)))
    assert text in page.texts and "<img src=y>.jsonl" in page.texts
    assert not page.all("script")
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)


def test_runs_are_drawn_together_under_names_that_differ(report, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_metrics(tmp_path / name / "metrics.jsonl", train_records())
    page = report(tmp_path / "a" / "metrics.jsonl", tmp_path / "b" / "metrics.jsonl")
    assert {"a/metrics.jsonl", "b/metrics.jsonl"} <= set(page.texts)
    assert len(page.all("polyline")) == 2 * 4


def test_one_slow_rank_and_one_spike_show_in_a_long_wide_run(report, tmp_path):
    records = train_records(10_000, loss=lambda i: 40.0 if i == 4321 else 2.0)
    records += [straggler_record(i, 4096, slow=3001) for i in range(1000, 10_001, 1000)]
    page = report(write_metrics(tmp_path / "big.jsonl", records))
    assert page.size < 300_000
    assert "rank 3001 (node375), iteration 10000: 2.00x" in page.texts
    assert sum(cell["style"] == "--heat:100%" for cell in page.all("rect")) == 10
    heights = {point.split(",")[1] for point in page.all("polyline")[0]["points"].split()}
    assert len(heights) == 2


def test_a_megatron_log_gives_its_curves_and_its_runaway(report, tmp_path):
    iterations, stragglers = LOGS["iteration"]["lines_old"], LOGS["straggler"]["lines_old_runaway"]
    lines = [line for pair in zip(iterations, stragglers[::3], strict=True) for line in pair]
    (tmp_path / "train.log").write_text("\n".join(lines))
    page = report(tmp_path / "train.log")
    assert "iteration 6: 9.235" in page.texts and "Learning rate" in page.texts
    assert any(text.startswith("Etpt runs away") for text in page.texts)


def test_the_page_is_not_written_over_its_input(tmp_path):
    run = write_metrics(tmp_path / "a.jsonl", train_records())
    assert cli.main(words("report", run, "--output", run)) == 2
    assert run.read_text().startswith('{"event"')


def routing_record(iteration, tokens, layers=None):
    layers = layers or list(range(3, 3 + len(tokens)))
    return {"event": "routing", "iteration": iteration, "layers": layers, "expert_tokens": tokens}


def test_the_latest_load_of_each_expert_is_drawn_by_layer(report, tmp_path):
    records = [record | {"max_expert_load": 2.5} for record in train_records()]
    records.insert(10, routing_record(10, [[1, 1, 1, 1]] * 2))
    records.append(routing_record(20, [[20, 10, 5, 5], [40, 0, 0, 0]]))
    page = report(write_metrics(tmp_path / "a.jsonl", records))
    cells = [(cell["class"], cell["style"].removeprefix("--heat:")) for cell in page.all("rect")]
    assert cells[:4] == [("heat", "50%"), ("heat", "0%"), *[("heat low", "50%")] * 2]
    assert cells[4:] == [("heat", "100%"), *[("heat low", "100%")] * 3]
    assert {"layer 4, expert 0: 4.00x", "iteration 20: 2.5"} <= set(page.texts)
    assert "Share of tokens dropped" not in page.texts


def test_one_popular_expert_shows_among_more_than_fit(report, tmp_path):
    tokens = [[100] * 513 for _ in range(65)]
    tokens[41][500] = 500
    records = [*train_records(), routing_record(20, tokens)]
    page = report(write_metrics(tmp_path / "a.jsonl", records))
    assert len(page.all("rect")) <= 64 * 256 and "layer 44, expert 500: 4.96x" in page.texts


@pytest.mark.parametrize(
    "tokens", [None, [], [[]], [3], [[1, "x"]], [[-1]], [[1], [2], [3]], [[1], [1, 2]]]
)
def test_a_damaged_table_of_experts_is_named_by_its_line(tmp_path, capsys, tokens):
    layers = [0, 1] if tokens and len(tokens) > 1 else [0]
    run = write_metrics(tmp_path / "a", [*train_records(), routing_record(20, tokens, layers)])
    assert cli.main(words("report", run, "--output", tmp_path / "run.html")) == 2
    assert f'{run}:21: "expert_tokens" does not' in capsys.readouterr().err
