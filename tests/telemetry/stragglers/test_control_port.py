"""The port that toggles the straggler detector."""

import socket
import sys
from contextlib import closing
from pathlib import Path

import pytest

from megatron_lite.errors import ConfigError
from megatron_lite.telemetry.stragglers.control_port import ControlPort


def test_any_connection_toggles_the_detector_and_a_taken_port_is_refused_by_name():
    control = ControlPort(0, on=True)
    try:
        with socket.create_connection(("127.0.0.1", control.port)) as silent:
            assert silent.makefile("rb").read().endswith(b"off after the next report\n")
        assert not control.on
        with pytest.raises(ConfigError, match=f"--straggler-ctrlr-port {control.port} cannot"):
            ControlPort(control.port, on=True)
    finally:
        control.close()


@pytest.mark.skipif(sys.platform != "linux", reason="sockets are found in /proc")
def test_it_listens_only_on_loopback():
    with closing(ControlPort(0, on=True)) as control:
        rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.open()]
    listening = [row[1] for row in rows if row[3] == "0A"]
    port = f":{control.port:04X}"
    assert [address for address in listening if address.endswith(port)] == [f"0100007F{port}"]
