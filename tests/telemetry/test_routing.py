"""What a sparse run logs about its routers, and when it says that they have collapsed."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from megatron_lite import cli
from megatron_lite.analysis.run_files import read_history
from megatron_lite.arguments.parse import parse
from megatron_lite.state import Routing, Step, TokenCounts
from megatron_lite.telemetry.routing import RoutingRecords, routing_scalars
from megatron_lite.telemetry.routing_collapse import CollapseWatch
from tests.support import TINY_JOB, launch, words
from tests.telemetry.boards import curves

SPARSE = f"{TINY_JOB} --num-experts 8"
EVEN, COLLAPSED = [32] * 8, [128, 120, 8, 0, 0, 0, 0, 0]


def step_with(iteration, *tokens, updated=True):
    layers = tuple(range(1, 2 * len(tokens), 2))
    routing = Routing(layers, tokens, sum(tokens[0]), {}, 0.0)
    step = Step(iteration, 8 * iteration, TokenCounts(), 1, 1, 1.0, 1.0, 1e-3, 1.0, updated)
    return replace(step, routing=routing)


def config_of(*flags):
    return parse(words(SPARSE, "--train-iters 5000", *flags), world_size=1).config


def warnings(config, tokens_at, steps=1000):
    watch = CollapseWatch(config)
    found = {i: watch.add(step_with(i, *tokens_at(i))) for i in range(1, steps + 1)}
    return {iteration: text for iteration, text in found.items() if text}


@pytest.mark.slow
def test_a_sparse_job_logs_megatrons_keys_everywhere_and_our_readers_take_them(tmp_path):
    flags = """
        --num-layers 4 --moe-layer-freq 2 --moe-per-layer-logging --log-interval 2 --train-iters 12
        --moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.01 0.01
        --moe-z-loss-coeff 0.001 --moe-expert-capacity-factor 1.25 --expert-model-parallel-size 2
    """
    board, metrics, log = tmp_path / "board", tmp_path / "metrics.jsonl", tmp_path / "train.log"
    job = launch(SPARSE, flags, "--tensorboard-dir", board, "--metrics-file", metrics, ranks=2)
    found, records = curves(board), job.events("train")
    assert "2 ranks (TP 1, CP 1, DP 2, PP 1; EP 2, ETP 1)" in job.output
    total, active = re.search(r"model: (\S+) parameters \((\S+) active", job.output).groups()
    expert = 2 * 32 * 128 + 128 + 32
    assert int(total.replace(",", "")) - int(active.replace(",", "")) == 2 * 6 * expert

    def values(tag):
        return np.array([value for _, value in found[tag]])

    losses = ("load_balancing_loss", "seq_load_balancing_loss", "z_loss")
    for key in (*losses, "max_expert_load", "dropped_token_fraction"):
        assert [r[key] for r in records] == pytest.approx(values(key).reshape(6, 2).mean(axis=1))
    for key, join in (*((key, np.mean) for key in losses), ("max_expert_load", np.max)):
        by_layer = [values(f"moe/{key}_layer_{layer}") for layer in (0, 2)]
        assert join(by_layer, axis=0) == pytest.approx(values(key))
        assert f"moe/{key}_layer_1" not in found
    for record in records:
        fields = " | ".join(f"{key}: {record[key]:.6E}" for key in losses)
        assert f"| lm loss: {record['loss']:.6E} | {fields} | loss scale: " in job.output

    tables = {record["iteration"]: record for record in job.events("routing")}
    assert list(tables) == [2, 4, 6, 8, 10, 12] and tables[12]["layers"] == [0, 2]
    kept = np.sum(tables[12]["expert_tokens"]) / (2 * 2 * records[-1]["tokens"])
    assert 0 < 1 - kept == pytest.approx(records[-1]["dropped_token_fraction"])

    log.write_text(job.output)
    golden = tmp_path / "golden.json"
    assert cli.main(words("compare", log, "--write-golden", golden)) == 0
    for other in (log, board, golden):
        assert cli.main(words("compare", other, metrics, "--loss-rtol 1e-6")) == 0
    assert read_history(board).max_expert_load.get(12).value == values("max_expert_load")[-1]


def test_a_dense_job_logs_none_of_it(tmp_path):
    job = launch(TINY_JOB, "--tensorboard-dir", tmp_path, "--train-iters 2")
    printed = re.sub(r"(?m)^  \w+ \.+ .*", "", job.output)  # without the listing of the arguments
    logged = printed + json.dumps(job.records) + " ".join(curves(tmp_path))
    assert not re.search("expert|routing|active|dropped|balancing", logged)


@pytest.mark.slow
def test_a_resumed_run_sets_its_later_tables_aside_and_collapse_reaches_the_log(tmp_path):
    files = ("--save", tmp_path, "--load", tmp_path, "--metrics-file", tmp_path / "metrics.jsonl")
    flags = "--lr 0.05 --train-iters 40 --log-interval 10 --save-interval 20"
    first = launch(SPARSE, flags, *files, "--moe-per-layer-logging")
    assert first.output.count("WARNING: routing has collapsed in layer") == 1
    assert "--moe-per-layer-logging has no effect without --tensorboard-dir" in first.output
    job = launch(SPARSE, flags, *files, "--ckpt-step 20 --exit-interval 25")
    assert [record["iteration"] for record in job.events("routing")] == [10, 20, 25]


def test_a_batch_that_was_passed_over_has_no_scalars_and_no_table():
    step, records = step_with(1, [0] * 8), RoutingRecords()
    records.add(step)
    assert routing_scalars(step.routing, per_layer=True) == {} and not records.end_window(step)


def test_a_step_with_a_nan_loss_stays_out_of_the_table():
    records = RoutingRecords()
    records.add(step_with(1, EVEN))
    records.add(step := replace(step_with(2, COLLAPSED, updated=False), loss=float("nan")))
    assert records.end_window(step)["expert_tokens"] == [EVEN]


def test_a_long_run_has_few_tables_and_each_is_of_its_own_window():
    records, written = RoutingRecords(), []
    for iteration in (*range(1, 1000), *range(1000, 10**6 + 1, 1000)):
        records.add(step := step_with(iteration, [iteration, 1]))
        written += filter(None, [records.end_window(step)])
    written.append(records.take_unwritten())
    assert 40 < len(written) <= 60 and written[-1]["iteration"] == 10**6
    assert all(record["expert_tokens"] == [[record["iteration"], 1]] for record in written)
    assert records.take_unwritten() is None


def test_the_warning_comes_once_and_again_only_when_twice_as_many_layers_have_collapsed():
    def tokens_at(iteration):
        return [COLLAPSED if iteration > start else EVEN for start in (300, 100, 500, 700)]

    found = warnings(config_of(), tokens_at)
    assert list(found) == [120, 320, 720]
    assert found[120] == (
        "WARNING: routing has collapsed in layer 3 at iteration 120. In layer 3, 5 of 8 experts "
        "get under 10% of the average tokens, and the busiest gets 4.0x. Resume or restart with "
        "--moe-aux-loss-coeff 0.01."
    )
    assert "in layers 1, 3, 5, 7 at" in found[720]


TYPE, BIAS = "--moe-router-load-balancing-type", "--moe-router-enable-expert-bias"


@pytest.mark.parametrize(
    ("flags", "iteration", "remedy"),
    [
        ("--moe-z-loss-coeff 0.001", 20, "--moe-aux-loss-coeff 0.01"),
        (f"{TYPE} none --moe-aux-loss-coeff 1", 20, f"{TYPE} aux_loss --moe-aux-loss-coeff 0.01"),
        (f"{TYPE} sinkhorn", 20, f"{TYPE} aux_loss --moe-aux-loss-coeff 0.01"),
        ("--moe-aux-loss-coeff 1e-6", 200, "--moe-aux-loss-coeff 0.01"),
        ("--moe-aux-loss-coeff 0.01 --lr-warmup-iters 300", 500, "--moe-aux-loss-coeff 0.1"),
        (
            f"{TYPE} aux_loss seq_aux_loss --moe-aux-loss-coeff 0 0.002",
            200,
            "--moe-aux-loss-coeff 0 0.02",
        ),
        (f"{BIAS} --moe-router-score-function sigmoid", 500, "--moe-router-bias-update-rate 0.01"),
    ],
)
def test_balancing_is_given_time_and_the_remedy_is_accepted_as_printed(flags, iteration, remedy):
    config = config_of(flags)
    (found,) = warnings(config, lambda i: [COLLAPSED]).items()
    assert found[0] == iteration and found[1].endswith(f"restart with {remedy}.")
    assert config_of(flags, remedy).router != config.router
    assert not warnings(config, lambda i: [COLLAPSED if i <= iteration - 10 else EVEN])


def test_collapses_that_balancing_undoes_do_not_add_up():
    config = config_of("--moe-aux-loss-coeff 0.01")
    assert not warnings(config, lambda i: [COLLAPSED if i % 200 < 150 else EVEN])


@pytest.mark.parametrize("tokens", [1, 8, 4096])
def test_uneven_but_healthy_routing_is_no_collapse_however_small_the_batch(tokens):
    random, config = np.random.default_rng(0), config_of("--num-experts 256")
    shares = random.lognormal(0, 1, 256)
    assert not warnings(config, lambda i: [random.multinomial(2 * tokens, shares / shares.sum())])


def test_an_imported_router_may_leave_experts_idle_as_long_as_it_gets_no_worse():
    config, narrow = config_of("--finetune"), [64] * 4 + [0] * 4
    assert list(warnings(config, lambda i: [narrow if i <= 500 else COLLAPSED])) == [520]
    assert list(warnings(config_of(), lambda i: [narrow])) == [20]
