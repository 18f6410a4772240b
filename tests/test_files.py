import os
import signal
from pathlib import Path

import pytest

from varifocal import files
from varifocal.signals import STOP_SIGNALS


def visible(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def run(folder, contents, then=lambda: None, inputs=()):
    with files.output_folder(folder, "predict", {name.split("/")[0] for name in contents}, inputs) as staging:
        for name, text in contents.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)
        then()


def test_save_replaces_only_its_own_unchanged_files(tmp_path):
    model = tmp_path / "new/m.onnx"
    notes = tmp_path / "new/m.json"
    files.save({model: b"1"}, "export")
    files.save({model: b"2"}, "export")
    with pytest.raises(FileExistsError, match="not written by evaluate"):
        files.save({model: b"3"}, "evaluate")
    notes.write_text("mine")
    with pytest.raises(FileExistsError, match=r"m\.json exists"):
        files.save({model: b"3", notes: b"3"}, "export")
    assert visible(model.parent) == {"m.onnx": "2", "m.json": "mine"}
    model.write_text("4")
    with pytest.raises(FileExistsError, match="changed since"):
        files.check_replaceable([model], "export")


def test_two_writers_of_one_file_do_not_share_a_partial_one(tmp_path):
    with files.replacing(tmp_path / "a") as first, files.replacing(tmp_path / "a") as second:
        first.write(b"first")
        second.write(b"the second")
    assert os.listdir(tmp_path) == ["a"] and visible(tmp_path) == {"a": "first"}


def test_an_output_folder_holds_one_run(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, {"a.json": "1", "images/a": "1", "labels/a": "1"})
    run(tmp_path, {})
    assert len(visible(tmp_path)) == 4
    run(tmp_path, {"a.json": "2", "images/b": "2"})
    assert visible(tmp_path) == {"notes.txt": "mine", "a.json": "2", "images/b": "2"}
    assert files.outputs_of("predict", tmp_path) == {"a.json", "images"} and not (tmp_path / "labels").exists()
    with pytest.raises(FileExistsError, match="one of the sources"):
        run(tmp_path, {"a.json": "3"}, inputs=[str(tmp_path / "images/b")])
    with pytest.raises(FileExistsError, match="in use"):
        run(tmp_path, {}, lambda: run(tmp_path, {}))


def test_a_correction_made_during_a_run_is_kept_and_so_is_the_run(tmp_path):
    run(tmp_path, {"labels/a": "1"})
    with pytest.raises(FileExistsError, match="changed since"):
        run(tmp_path, {"labels/a": "2"}, lambda: (tmp_path / "labels/a").write_text("corrected"))
    assert visible(tmp_path) == {"labels/a": "corrected", "labels.partial/a": "2"}


@pytest.mark.parametrize("number", [signal.SIGINT, *STOP_SIGNALS])
def test_a_signal_keeps_the_earlier_run_and_the_work_so_far(tmp_path, number):
    handler = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, handler)  # the tests may run under nohup
    try:
        run(tmp_path, {"a.json": "1"})
        with pytest.raises((KeyboardInterrupt, SystemExit)) as stopped:
            run(tmp_path, {"a.json": "2"}, lambda: signal.raise_signal(number))
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, before)
    assert number == signal.SIGINT or stopped.value.code == 128 + number
    assert visible(tmp_path) == {"a.json": "1", "a.partial.json": "2"}
    run(tmp_path, {"a.json": "3"})
    assert visible(tmp_path) == {"a.json": "3"}


def test_a_record_cannot_name_files_outside_its_folder(tmp_path):
    run(tmp_path, {"a": "1"})
    record = Path(tmp_path, ".varifocal-predict.json").read_text().replace('"a"', '"../a"')
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.varifocal-predict.json").write_text(record)
    run(tmp_path / "out", {"b": "2"})
    assert visible(tmp_path) == {"a": "1", "out/b": "2"}


def test_a_new_folder_is_filled_wholly_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), files.new_folder(tmp_path, "convert") as staging:
        (staging / "a").write_text("1")
        raise KeyboardInterrupt
    staging.mkdir()  # as SIGKILL leaves it
    (staging / "stale").write_text("1")
    with files.new_folder(tmp_path, "convert") as staging:
        (staging / "a").write_text("2")
    assert visible(tmp_path) == {"a": "2"}
    with pytest.raises(FileExistsError, match="already holds"), files.new_folder(tmp_path, "convert"):
        pass
