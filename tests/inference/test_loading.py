import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from helpers import python

import varifocal


@pytest.fixture
def hub(trained, tmp_path, monkeypatch):
    """A server on this machine, with one repository. Gives the paths that it is asked for."""
    requests = []
    contents = (trained / "model.safetensors").read_bytes()
    files = {"/me/shapes/resolve/main/model.safetensors", "/me/shapes/resolve/v2/old/small.safetensors"}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            if "/me/down/" in self.path:
                self.send_response(503)
            elif self.path in files:
                self.send_response(200)
                self.send_header("X-Repo-Commit", "a" * 40)
                self.send_header("ETag", '"1"')
                self.send_header("Content-Length", len(contents))
            else:
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound" if "/me/shapes/" in self.path else "RepoNotFound")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.path in files:
                self.wfile.write(contents)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, options in {
            "hf_hub_url": {"endpoint": endpoint},
            "get_hf_file_metadata": {"token": False},
            "hf_hub_download": {"endpoint": endpoint, "cache_dir": tmp_path, "token": False},
        }.items():
            monkeypatch.setattr(huggingface_hub, name, partial(getattr(huggingface_hub, name), **options))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)  # whatever the environment says
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield requests
        server.shutdown()


def test_a_model_from_the_hub_is_kept_for_use_offline(hub, trained, monkeypatch):
    photo = trained / "data/images/val/0001.jpg"
    expected = varifocal.load(trained).predict(photo).to_dicts()
    for address in "hf://me/shapes", "hf://me/shapes@v2/old/small.safetensors":
        assert varifocal.load(address).predict(photo).to_dicts() == expected
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert varifocal.info("hf://me/shapes") == varifocal.info(trained)
    with pytest.raises(varifocal.DataError, match="cannot be reached"):
        varifocal.load("hf://me/other")


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://me", "expected hf://owner/name"),
        ("hf://me/other", "no such repo"),
        ("hf://me/shapes/a.onnx", "no a.onnx"),
    ],
)
def test_a_wrong_hub_address_is_explained(hub, address, cause):
    with pytest.raises(varifocal.DataError, match=f"{address}: .*{cause}"):
        varifocal.load(address)


def test_a_hub_that_is_down_is_asked_once(hub):
    with pytest.raises(varifocal.DataError, match="cannot be reached"):
        varifocal.load("hf://me/down")
    assert len(hub) == 1


def test_info_tells_what_training_found_and_holds_no_path(run, trained):
    detector = varifocal.load(trained)
    text = run("info", trained, "--json")[1]
    description = json.loads(text)
    assert description["classes"] == detector.classes and description["size"] == 192
    assert list(description["thresholds"].values()) == detector.metadata.calibration.thresholds
    assert description["validation"]["AP"] > 0.3 and str(trained) not in text
    assert json.loads(json.dumps(varifocal.info(detector))) == description
    assert f"AP {100 * description['validation']['AP']:.1f}" in run("info", trained)[1]


def test_info_loads_no_torch(trained):
    python("-c", f"import sys, varifocal; varifocal.info({str(trained)!r}); assert 'torch' not in sys.modules")
