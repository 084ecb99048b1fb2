"""The command line itself, in fresh interpreters and under the real torchrun."""

import json
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from tests.integration.launchers import run, started, torchrun

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc")


def with_fault(**fault):
    return torchrun("-m", "tests.integration.faults", json.dumps(fault), "pretrain")


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def messages(output):
    return [line for line in output.splitlines() if line.startswith("error: ")]


def test_flags_are_refused_without_torch_and_with_the_nearest_name(tmp_path):
    (tmp_path / "torch.py").write_text("raise AssertionError('torch was imported')")
    command = [sys.executable, "pretrain_gpt.py"]
    code, output = run(command, tmp_path, "--exit-intervall 2", PYTHONPATH=str(tmp_path))
    assert (code, len(messages(output))) == (2, 1)
    assert "--exit-interval" in output.replace("--exit-intervall", "")


@pytest.mark.slow
def test_a_warning_during_the_import_of_torch_is_kept_and_no_compiler_is_needed(tmp_path):
    flags = "--exit-signal-handler --save-interval 100 --save", tmp_path / "run"
    with started([sys.executable, "pretrain_gpt.py"], tmp_path, *flags, PATH="") as process:
        wait_for(lambda: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text(), process)
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == 0
    assert "after receiving SIGUSR1" in (tmp_path / "output").read_text()
    assert (tmp_path / "run" / "latest_checkpointed_iteration.txt").exists()


@slow
def test_a_port_in_use_is_one_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        code, output = run([sys.executable, "pretrain_gpt.py"], tmp_path, **place)
    assert code == 2
    assert output.splitlines() == messages(output)
    assert f"cannot listen on 127.0.0.1:{port}" in output


@slow
def test_a_mistake_on_one_worker_is_printed_before_torchrun_ends_the_rest(tmp_path):
    code, output = run(with_fault(action="mistake", moment="flags"), tmp_path)
    assert code != 0
    assert messages(output) == ["error: corpus.bin is missing here"]
    assert "exitcode: 2" in output
    assert "megatron_lite/" not in output


@slow
def test_ctrl_c_to_torchrun_saves_once(tmp_path):
    command = with_fault(action="await_signal")
    flags = "--save-interval 100 --save", tmp_path / "run", "--exit-status-file", tmp_path / "end"
    with started(command, tmp_path, *flags) as process:
        wait_for(lambda: "awaiting a signal" in (tmp_path / "output").read_text(), process)
        process.send_signal(signal.SIGINT)
    assert (tmp_path / "end").read_text() == "stopped\n"
    assert [path.name for path in (tmp_path / "run").glob("*iter_*")] == ["iter_0000003"]


@slow
def test_a_second_ctrl_c_to_torchrun_does_not_wait_for_the_step(tmp_path):
    output = tmp_path / "output"
    command = with_fault(action="doze_after_a_signal")
    with started(command, tmp_path, "--exit-signal-handler") as process:
        # torchrun signals its ranks one by one, so wait until both have had the first.
        for cues in (["awaiting a signal"], ["press Ctrl-C again", "dozing after a signal"]):
            wait_for(lambda cues=cues: all(cue in output.read_text() for cue in cues), process)
            process.send_signal(signal.SIGINT)
    assert "forcefully" not in output.read_text()  # torchrun's word for SIGKILL, after 30 s
    assert messages(output.read_text()) == []


@slow
@pytest.mark.parametrize(("action", "rank"), [("SIGKILL", 1), ("SIGSTOP", 0)])
def test_a_dead_or_frozen_worker_is_named_and_no_process_is_left(tmp_path, action, rank):
    code, output = run(with_fault(action=action, rank=rank), tmp_path, "--hang-timeout-seconds 10")
    assert code != 0
    (message,) = messages(output)
    assert f"rank {rank} on {socket.gethostname()} at iteration 3 (training)" in message
