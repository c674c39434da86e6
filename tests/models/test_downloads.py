"""Failed downloads of pretrained weights, against a mock of Hugging Face on loopback."""

import http.server
import os
import subprocess
import sys
import threading

import pytest

CONTENT = b"weights" * 1000
REVISION = "0" * 40
# A new process, because `huggingface_hub` reads its endpoint and its proxies once.
SCRIPT = f"""
import time
from middlegan_tf.errors import InputError
from middlegan_tf.models.pretrained import Pretrained

time.sleep = lambda seconds: None  # the backoff between retries
model = Pretrained("owner/model", "{REVISION}", ("model.safetensors",))
try:
    print((model.get_directory() / "model.safetensors").read_text())
except InputError as error:
    print(error)
"""


class MockHub(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(407)

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": REVISION, "ETag": '"1"', "Content-Length": len(CONTENT)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if not self.server.drops_connections:
            self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.drops_connections, server.address = False, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def download_weights(cache_directory, **variables):
    """Return the downloaded text or the error message."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("HF_", "MIDDLEGAN_")) and not name.upper().endswith("_PROXY")
    }
    environment |= {"HF_HOME": str(cache_directory), "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    (line,) = process.stdout.splitlines()
    return line


def test_a_dropped_download_gives_one_message_and_the_next_attempt_succeeds(hub, tmp_path):
    hub.drops_connections = True
    message = download_weights(tmp_path, HF_ENDPOINT=f"http://{hub.address}")
    assert message.startswith("Could not download owner/model")
    assert "MIDDLEGAN_WEIGHTS" in message
    hub.drops_connections = False
    assert download_weights(tmp_path, HF_ENDPOINT=f"http://{hub.address}") == CONTENT.decode()


@pytest.mark.parametrize(("scheme", "cause"), [("http", "407"), ("socks", "socks")])
def test_a_refusing_or_unsupported_proxy_gives_one_message_with_the_cause(hub, tmp_path, scheme, cause):
    message = download_weights(tmp_path, HF_ENDPOINT=f"https://{hub.address}", HTTPS_PROXY=f"{scheme}://{hub.address}")
    assert message.startswith("Could not download owner/model")
    assert cause in message.lower()
