"""What a rank makes of its launcher's variables, and what it sets for torch."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.environment import Launch, first_host, read_launch
from megatron_lite.commands import process
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.launch import gpu_index

BATCH_SHELL = {"SLURM_JOB_ID": "41", "SLURM_PROCID": "0", "SLURM_NTASKS": "20"}
SRUN = BATCH_SHELL | {
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
}
TORCHRUN = {
    "RANK": "5",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "first",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}


@pytest.mark.parametrize(
    "environ", [{}, BATCH_SHELL, BATCH_SHELL | {"SLURM_STEP_ID": "4294967290"}]
)
def test_python_in_a_batch_or_interactive_shell_waits_for_nobody(environ):
    assert read_launch(environ) == Launch()


def test_srun_gives_the_ranks_and_the_first_host():
    assert read_launch(SRUN) == Launch(17, 20, 1, 4, "gpu07", 20697)


def test_a_preset_address_wins_over_the_node_list():
    launch = read_launch(SRUN | {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "6000"})
    assert (launch.master_addr, launch.master_port) == ("10.0.0.1", 6000)


@pytest.mark.parametrize("name", ["SLURM_JOB_ID", "SLURM_STEP_ID"])
def test_neighbouring_jobs_and_steps_take_different_ports(name):
    assert read_launch(SRUN | {name: "42"}).master_port != read_launch(SRUN).master_port


def test_a_step_can_be_smaller_than_its_job():
    assert read_launch(SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}) == Launch()


def test_torchrun_wins_over_the_srun_that_started_it():
    assert read_launch(SRUN | TORCHRUN) == Launch(5, 8, 1, 4, "first", 29500, True)


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [
        ("a", "a"),
        ("a1,b[2-3]", "a1"),
        ("n[009-120],m", "n009"),
        ("r[1,3]-n[02-04].ib", "r1-n02.ib"),
    ],
)
def test_the_first_host_of_a_node_list(nodelist, host):
    assert first_host(nodelist) == host


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (TORCHRUN | {"RANK": "8"}, "RANK=8 must be less than WORLD_SIZE=8"),
        (TORCHRUN | {"RANK": "-1"}, "RANK='-1'"),
        (TORCHRUN | {"WORLD_SIZE": "two"}, "WORLD_SIZE='two'"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT=70000"),
        ({"RANK": "1"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "8"}, "RANK is not set"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[1-"}, "set MASTER_ADDR"),
    ],
)
def test_a_bad_variable_is_named(environ, message):
    with pytest.raises(ConfigError, match=message):
        read_launch(environ)


@given(
    st.sampled_from([{}, SRUN, TORCHRUN]),
    st.dictionaries(
        st.sampled_from(sorted(SRUN | TORCHRUN)), st.text("0123456789-[],(x) a²"), max_size=3
    ),
)
def test_any_environment_gives_a_launch_or_a_named_error(base, changes):
    try:
        launch = read_launch(base | changes)
    except ConfigError as error:
        assert any(name in str(error) for name in SRUN | TORCHRUN)
    else:
        assert 0 <= launch.rank < launch.world_size
        assert process.threads_per_rank(launch, base | changes, allowed=8, machine=8) >= 1


def test_each_rank_takes_its_own_gpu():
    assert gpu_index(read_launch(TORCHRUN), visible=4) == 1
    assert gpu_index(read_launch(SRUN), visible=1) == 0
    with pytest.raises(ConfigError, match="local rank 1 has no GPU"):
        gpu_index(read_launch(TORCHRUN), visible=1)
