import pytest

import varifocal


@pytest.fixture(scope="session", autouse=True)
def runtime():
    pytest.importorskip("onnxruntime")


@pytest.fixture(scope="session")
def any_size(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("any-size") / "model.onnx"
    varifocal.export(trained, out=path)
    return path


@pytest.fixture(scope="session")
def static(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("static") / "model.onnx"
    varifocal.export(trained, out=path, size=(192, 128))
    return path
