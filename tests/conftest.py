import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from supervised_runs import NEWTON, finish, make_home, outcome

torch.set_num_threads(1)
# The server that forks the ranks of `helpers.Started` finds its modules by this alone.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [*map(str, Path(__file__).parents[:2]), *filter(None, [os.getenv("PYTHONPATH")])]
)


@pytest.fixture
def graphs():
    """The graphs that torch.compile makes. They are traced as for a GPU, and then run without Inductor."""
    made = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        made.append(graph)  # not before: a 0-d float64 input on a CPU makes the compiler start its trace again
        return compiled

    torch.compiler.reset()
    with torch.compiler.set_stance("default", force_backend=backend):
        yield made


@pytest.fixture
def hub(tmp_path):
    """A Hugging Face Hub on the loopback address that serves `hub.files`; `hub.env` points the client at it."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = server.files.get(self.path.replace(f"/{'0' * 40}/", "/main/"))
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            if "/resolve/" in self.path:
                server.downloads.append(self.path.rpartition("/")[2])
            body = self.do_HEAD()
            if self.path.rpartition("/")[2] == server.stalls_in:
                self.wfile.write(body[: len(body) // 2])
                server.stalled.set()
                self.rfile.read()  # until the client is gone
            else:
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.downloads, server.stalls_in, server.stalled = {}, [], None, threading.Event()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_ETAG_TIMEOUT": "10",  # the client's default, whatever the machine has set
            "TIKTOKEN_CACHE_DIR": "",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Its folder, and its losses and final weights."""
    finish(home := make_home(tmp_path_factory.mktemp("unbroken")), *NEWTON, "--seed=1", "--checkpoint-dir=saved")
    return home, outcome(home)
