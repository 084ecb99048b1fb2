"""What ranks must agree on, with a thread for each rank and one store."""

import gzip
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.config import OptimizerConfig, PretrainConfig, SftConfig
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.failure import name_ranks
from megatron_lite.supervision import agreement, input_files
from tests.checkpoint.support import write_manifest
from tests.data.files import compressed_shards
from tests.data.sft.chats import conversations, write_rows
from tests.data.support import counting_dataset
from tests.support import ROOT, TINY_JOB, words

HOST = socket.gethostname()
SAVED = ROOT / "tests" / "checkpoint" / "version_1"


def on_threads(check, arguments):
    """The message that every rank raises, or None."""
    store, size = dist.HashStore(), len(arguments)

    def outcome(rank):
        try:
            return check(*arguments[rank], StoreBarrier(store, rank, size))
        except ConfigError as error:
            return str(error)

    with ThreadPoolExecutor(size) as pool:
        (message,) = set(pool.map(outcome, range(size)))
    return message


def compare(*configs):
    return on_threads(agreement.check_same_inputs, [(config, config) for config in configs])


def config_of(*flags, base=TINY_JOB, recipe=PretrainConfig):
    return parse(words(base, *flags), recipe=recipe, world_size=2).config


def sft_config(model, data, *flags):
    paths = ("--pretrained-checkpoint", model, "--data-path", data)
    return config_of(*paths, *flags, base="--seq-length 64 --lr 1e-3", recipe=SftConfig)


def flip_byte(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 2e-3", "--seed 7", "--train-iters 9", "--global-batch-size 16", "--hidden-size 64",
        "--tensor-model-parallel-size 2", "--bf16", "--swiglu", "--weight-decay 0.5",
        "--split 60,35,5", "--log-interval 2", "--eval-iters 1", "--exit-signal-handler",
        "--no-check-for-nan-in-loss-and-grad", "--vocab-size 2000", "--iterations-to-skip 2",
        "--load nowhere", "--hooks module:Hook", "--untie-embeddings-and-output-weights",
    ],
)  # fmt: skip
def test_a_flag_that_one_rank_has_is_named_with_that_rank(flags):
    message = compare(config_of(flags), config_of(), config_of())
    (line, *_) = [line for line in message.splitlines() if flags.split()[0] in line.split(": ")[0]]
    assert f": rank 0 on {HOST} has " in line
    assert f", but ranks 1, 2 on {HOST} have " in line


def test_a_field_that_is_added_later_is_compared():
    @dataclass(frozen=True)
    class Extended(OptimizerConfig):
        novelty: int = 0

    configs = [replace(config_of(), optimizer=Extended(novelty=rank)) for rank in range(2)]
    assert f"optimizer.novelty: rank 1 on {HOST} has 1, but rank 0" in compare(*configs)


def test_a_ranks_own_outputs_and_limits_may_differ():
    own = """--metrics-file m --data-cache-path c --tensorboard-dir t --exit-duration-in-mins 9
        --hang-timeout-seconds 50 --profile --distributed-backend gloo --exit-status-file a"""
    assert compare(config_of(own), config_of("--exit-status-file b")) is None


def test_scalar_logs_must_agree_where_they_cause_a_collective():
    norm = "--log-params-norm"
    assert "--tensorboard-dir" in compare(config_of(norm, "--tensorboard-dir t"), config_of(norm))


def test_a_node_that_has_lost_its_gpus_is_named():
    devices = [(torch.device(name),) for name in ("cuda", "cuda", "cuda", "cpu")]
    message = on_threads(agreement.check_same_platform, devices)
    assert f"rank 3 on {HOST} has only the CPU, but ranks 0-2 on {HOST} have a GPU" in message
    assert "nvidia-smi" in message


@pytest.fixture
def nodes(tmp_path):
    """Two nodes' own disks, with equal datasets."""
    folders = [tmp_path / f"node{node}" for node in range(2)]
    for folder in folders:
        counting_dataset(folder / "a", 0)
        counting_dataset(folder / "b", 200)
    return folders


def blends(nodes, weights=("1", "1")):
    return [
        config_of("--data-path 1", node / "a", weight, node / "b")
        for node, weight in zip(nodes, weights, strict=True)
    ]


def test_copies_of_a_dataset_may_have_other_paths(nodes):
    assert compare(*blends(nodes)) is None


def test_a_stale_bin_of_the_same_size_is_named(nodes):
    flip_byte(nodes[1] / "b.bin", 123)
    (_, line, _) = compare(*blends(nodes)).splitlines()
    assert line.startswith(
        f"  the .bin of path 2 of --data-path: rank 1 on {HOST} has {nodes[1]}/b"
    )
    assert compare(*blends(nodes, ("0", "0"))) is None  # it is then never read


def test_a_file_that_one_node_lacks_is_named(nodes):
    (nodes[1] / "a.idx").unlink()
    assert f"rank 1 on {HOST} has no file {nodes[1]}/a.idx" in compare(*blends(nodes))


def test_the_weights_of_a_blend_must_agree(nodes):
    assert "with the weights 1.0 3.0" in compare(*blends(nodes, ("1", "3")))


def test_shared_files_are_not_read(nodes, monkeypatch):
    monkeypatch.setattr(input_files, "_contents", lambda *_: pytest.fail("it was read"))
    assert compare(*blends([nodes[0], nodes[0]])) is None


def test_a_huge_file_is_sampled_up_to_its_last_byte(tmp_path):
    digests = []
    for ending in (b"a", b"a", b"b"):
        with (tmp_path / "sparse").open("wb") as file:
            file.seek(2**36)
            file.write(ending)
        digests.append(input_files.sampled_digest(tmp_path / "sparse", 2**16))
    assert digests[0] == digests[1] != digests[2]


@given(st.integers(1, 2**16), st.data())
def test_every_byte_of_a_file_within_the_limit_counts(tmp_path, size, data):
    (path := tmp_path / "file").write_bytes(bytes(size))
    before = input_files.sampled_digest(path, 2**16)
    flip_byte(path, data.draw(st.integers(0, size - 1)))
    assert input_files.sampled_digest(path, 2**16) != before


@pytest.fixture
def copied(chat_model, tmp_path):
    """Flags for two nodes with their own model and chats, and the second node's folder."""
    for node in "01":
        shutil.copytree(chat_model, tmp_path / node / "model")
        write_rows(tmp_path / node / "chats.jsonl", conversations(4))

    def configs():
        return [sft_config(tmp_path / n / "model", tmp_path / n / "chats.jsonl") for n in "01"]

    return configs, tmp_path / "1"


def test_chats_are_compared_by_their_text(copied):
    configs, node = copied
    text = (node / "chats.jsonl").read_bytes()
    (node / "chats.jsonl").write_bytes(gzip.compress(text.replace(b"\n", b"\r\n")))
    assert compare(*configs()) is None
    write_rows(node / "chats.jsonl", conversations(4)[::-1])
    assert f"rank 1 on {HOST} has {node}/chats.jsonl" in compare(*configs())


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_each_part_of_a_pretrained_folder_is_compared(copied):
    configs, node = copied
    flip_byte(node / "model" / "model.safetensors", -5)
    (node / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    edit_json(node / "model" / "tokenizer.json", lambda content: content["model"]["merges"].pop())
    labels = [line.split(": ")[0].strip() for line in compare(*configs()).splitlines()[1:-1]]
    assert labels == [
        "the tokenizer", "the chat template", "model.safetensors in --pretrained-checkpoint"
    ]  # fmt: skip


def test_a_template_file_is_compared_by_its_content(chat_model, tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", conversations(4))
    for name, text in (("a", "{{ 1 }}\n"), ("b", "{{ 1 }}\r\n"), ("c", "{{ 2 }}\n")):
        (tmp_path / name).write_text(text)
    a, b, c = (sft_config(chat_model, data, "--chat-template", tmp_path / n) for n in "abc")
    assert compare(a, b) is None
    assert f"--chat-template {tmp_path}/c" in compare(a, c)


def test_each_node_must_see_the_checkpoint_that_is_resumed(tmp_path):
    saves = [shutil.copytree(SAVED, tmp_path / node) for node in "01"]
    configs = [config_of("--load", save) for save in saves]
    assert compare(*configs) is None

    newest = max(saves[1].glob("iter_*"))
    later = shutil.copytree(newest, saves[0] / "iter_0000099")
    manifest = json.loads((later / "checkpoint.json").read_text())
    del manifest["sha256"]
    write_manifest(later, manifest | {"validation_loss": 1.0})
    (saves[0] / "latest_checkpointed_iteration.txt").write_text("99")
    assert f"rank 1 on {HOST} has no model in {saves[1]}/iter_0000099" in compare(*configs)
    assert f"rank 1 on {HOST} has {saves[0]}/iter_0000099" in compare(*configs[::-1])

    shutil.copytree(later, saves[1] / "iter_0000099")  # its tracker is only late to change
    assert compare(*configs) is None
    flip_byte(saves[1] / "iter_0000099" / "checkpoint.json", 200)
    assert "checkpoint.json in --load" in compare(*configs)


def test_all_ranks_must_save_to_one_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_PROBE_SECONDS", 0.01)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    a, link, b = (config_of("--save-interval 1 --save", tmp_path / n) for n in ("a", "link", "b"))
    assert compare(a, link) is None
    assert f"--save: rank 1 on {HOST} has {tmp_path}/b, which rank 0 does not" in compare(a, b)
    assert list(tmp_path.glob("*/*")) == list(tmp_path.glob("*/.*")) == []


def test_the_message_stays_short_in_a_large_job():
    def report(rank):
        seed = str(rank if rank >= 16000 else 1)
        return rank, f"gpu{rank // 8}", {"--seed": (seed, seed)}

    message = agreement.describe_differences(["--seed"], list(map(report, range(16384))))
    assert "rank 16000 on gpu2000 has 16000" in message
    assert "ranks 0-15999 on gpu0, gpu1, gpu2, gpu3, ... have 1" in message
    assert len(message) < 500


def test_ranks_are_named_in_ranges():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks({9, 8, 10, 1, 2, 5}) == "ranks 1, 2, 5, 8-10"
    assert name_ranks(range(0, 20, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more"


@pytest.mark.parametrize("flag", ["--valid-data-path", "--eval-prompts"])
def test_a_shard_that_one_node_lacks_is_named(flag, chat_model, tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", conversations(8))
    copies = [compressed_shards(tmp_path / name, conversations(8)) for name in "ab"]
    configs = [sft_config(chat_model, chats, "--eval-interval 1", flag, copy) for copy in copies]
    (copies[1] / "README.md").unlink()
    assert compare(*configs) is None
    (copies[1] / "data" / "part-2.jsonl.xz").unlink()
    assert f"{flag}: rank 1 on {HOST} has {copies[1]} (3 files, " in compare(*configs)
