"""`--straggler-ctrlr-port`: any request to this port toggles the straggler detector."""

import socket
import threading
from contextlib import suppress

from megatron_lite.errors import ConfigError

_TIMEOUT_SECONDS = 0.2  # the longest wait for a silent client, and for `close`


class ControlPort:
    """A minimal HTTP server. It has no authentication, so it listens only on loopback."""

    def __init__(self, port: int, on: bool) -> None:
        self.on = on  # the detector's state after the next report
        try:
            self._server = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"--straggler-ctrlr-port {port} cannot be opened: {error}. "
                f"Choose a free port, or leave the flag out."
            ) from error
        self.port: int = self._server.getsockname()[1]
        self._server.settimeout(_TIMEOUT_SECONDS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="straggler-port", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._server.close()

    def _serve(self) -> None:
        while not self._closing.is_set():
            with suppress(OSError), self._server.accept()[0] as client:
                client.settimeout(_TIMEOUT_SECONDS)
                with suppress(TimeoutError):
                    client.recv(4096)  # closing with the request unread would reset the client
                self.on = not self.on
                body = f"straggler detector {'on' if self.on else 'off'} after the next report\n"
                head = f"HTTP/1.0 200 OK\r\nContent-Length: {len(body)}\r\n\r\n"
                client.sendall((head + body).encode())
