"""A Hugging Face Hub on loopback, with one repository, whose answers a test can spoil."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "team/model"


@dataclass
class MockHub:
    url: str = ""
    commits: dict = field(default_factory=dict)  # each commit's folder
    branch: list = field(default_factory=list)  # each request for `main` takes one, but the last
    faults: dict = field(default_factory=dict)  # the statuses that a file, or "api", first gives
    requests: list = field(default_factory=list)  # (revision, file)

    def commit(self, folder):
        self.branch.append(commit := hashlib.sha1(str(folder).encode()).hexdigest())
        self.commits[commit] = folder
        return commit

    def answer(self, path):
        if not (found := re.match(rf"(/api/models)?/{NAME}/re\w+/(\w+)/?([^?]*)", path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit, name = found[2], "api" if found[1] else found[3]
        self.requests.append((commit, name))
        if self.faults.get(name):
            return self.faults[name].pop(0), {}, b""
        if commit == "main":
            commit = self.branch.pop(0) if self.branch[1:] else self.branch[0]
        folder, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if name == "api":
            files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*.*")]
            return 200, {}, json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode()
        if not (folder / name).is_file():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        body = (folder / name).read_bytes()
        return 200, headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body


@contextmanager
def serve():
    hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.path)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()


def use_hub(url, cache, set_attribute=setattr):
    """Point huggingface_hub, which has read its variables already, at a mock. It never waits."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    set_attribute(constants, "ENDPOINT", url)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    set_attribute(constants, "HF_HUB_CACHE", str(cache))
    set_attribute(_http, "time", _Hurried(_http.time))


@dataclass
class _Hurried:
    time: object

    def __getattr__(self, name):
        return (lambda _: None) if name == "sleep" else getattr(self.time, name)
