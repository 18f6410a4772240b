import os
import sys

import pytest
import torch
from filelock import FileLock
from helpers import SHARED
from hypothesis import HealthCheck, settings

import varifocal
from varifocal import cli, kernels
from varifocal.demo import generate

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    if config.getoption("numprocesses"):  # the workers inherit it, and would otherwise fight over the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference values and real data sets; set VARIFOCAL_SHARED to their folder")
    return SHARED


@pytest.fixture(params=["numba", "torch", "triton", "torch-cuda"])
def device(request):
    """Each backend in turn, and the device that its tensors live on."""
    backend = request.param.removesuffix("-cuda")
    on_gpu = request.param in ("triton", "torch-cuda")
    if backend == "triton":
        pytest.importorskip("triton")
    if request.param == "torch-cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with kernels.use_backend(backend):
        yield "cuda" if on_gpu and torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    generate(folder, {"train": 16, "val": 6, "test": 4})
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run folder whose model finds most shapes. Its data is in `data`. All workers share it, so only read it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    folder = root / "trained"
    finished = root / "trained.finished"
    with FileLock(root / "trained.lock"):
        if not finished.exists():
            generate(folder / "data", {"train": 200, "val": 40, "test": 24}, seed=1)
            varifocal.train(folder / "data", out=folder, steps=250, size=192, pretrained=False, backbone="test_resnet")
            finished.touch()
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """The exit status or message, and standard output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["varifocal", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, capsys.readouterr().out

    return run
