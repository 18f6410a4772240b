import json
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
from blobs import BlobRunner, blob_detector, crowd, numbered, scene, three, write_video, zero_some
from helpers import write
from PIL import Image

import varifocal
from varifocal.data.formats import WRITERS

detector = blob_detector()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(varifocal, "load", lambda *_, **__: detector, raising=False)


def save(name, pixels=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(three() if pixels is None else pixels).save(name)
    return name


def visible(folder="out"):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def read(name):
    return json.loads(Path("out", name).read_text("utf-8"))


def test_a_folder_holds_the_outputs_of_one_run():
    varifocal.predict(detector, save("a.png"), out="out", coco=True, yolo=True)
    varifocal.predict(detector, save("b.png"), out="out")
    assert visible() == {"detections.json", "sources.json", "images/b.jpg"}
    assert read("detections.json") == [{"image": "b.png"} | each for each in detector.predict("b.png").to_dicts()]


def test_a_run_that_reads_nothing_keeps_the_earlier_one(run):
    varifocal.predict(detector, save("a.png"), out="out")
    code, _ = run("predict", "model", write(Path("bad.jpg"), "x"), "--out", "out", "--yolo")
    assert "nothing was written" in code and len(read("detections.json")) == 3


def test_corrected_labels_and_other_peoples_files_are_kept():
    save("out/images/a.png")
    varifocal.predict(detector, "out/images", out="out", yolo=True, draw=False)
    with pytest.raises(FileExistsError, match=r"a\.png exists and was not written by predict"):
        varifocal.predict(detector, save("b.png"), out="out")
    write(Path("out/labels/a.txt"), "corrected")
    with pytest.raises(FileExistsError, match=r"a\.txt has been changed"):
        varifocal.predict(detector, "out/images", out="out", yolo=True, draw=False)
    assert Path("out/labels/a.txt").read_text() == "corrected"


def test_a_second_run_at_the_same_time_is_refused(monkeypatch):
    def second_run(*arguments):
        monkeypatch.undo()
        with pytest.raises(FileExistsError, match="in use"):
            varifocal.predict(detector, path, out=out)
        return detector.runner(*arguments[1:])

    path = Path(save("a.png")).absolute()
    out = Path("out").absolute()
    monkeypatch.setattr(BlobRunner, "__call__", second_run)
    assert varifocal.predict(detector, path, out=out).detections == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_earlier_run_and_a_partial_one_that_opens(run, monkeypatch, number):
    varifocal.predict(detector, save("a.png"), out="out")
    write_video(Path("long.mp4"), 60)
    find = BlobRunner.find
    calls = iter(range(60))

    def stopping(*arguments):
        if next(calls) == 30:
            signal.raise_signal(number)
        return find(*arguments)

    monkeypatch.setattr(BlobRunner, "find", stopping)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    code, _ = run("predict", "model", "long.mp4", "--out", "out")
    signal.signal(signal.SIGINT, before)
    frames = {row["frame"] for row in read("detections.partial.json")}
    assert code == 128 + number and len(read("detections.json")) == 3 and 10 < len(frames) <= 30
    assert len(list(varifocal.Video("out/images.partial/long.mp4"))) == len(frames)


def test_a_picture_that_cannot_be_saved_costs_nothing_else():
    shutil.move(save("a.png"), long := "x" * 254)
    summary = varifocal.predict(detector, [long, save("b.png")], out="out")
    assert len(read("detections.json")) == 6 and "images/b.jpg" in visible()
    assert len(summary.skipped) == 1 and "cannot write it" in read("sources.json")[0]["problems"][0]


def test_a_video_that_cannot_be_written_whole_is_reported():
    resource = pytest.importorskip("resource")
    write_video(Path("a.mp4"), 40)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        summary = varifocal.predict(detector, "a.mp4", out="out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert summary.images == 40 and "a.mp4: cannot write" in summary.skipped[0] and "images/a.mp4" not in visible()


@pytest.mark.parametrize("rate", [5, 211.222])  # the second is too fine for MPEG-4
def test_videos_are_drawn_at_their_own_pace(rate):
    sources = [write_video(Path("a.avi"), 9, "MJPG", rate), write_video(Path("b.ts"), 4), write(Path("bad.mp4"), "x")]
    summary = varifocal.predict(detector, sources, out="out", stride=2)
    drawn = cv2.VideoCapture("out/images/a.mp4")
    assert [row["frame"] for row in read("detections.json")] == [0, 2, 4, 6, 8, 0, 2] and len(summary.skipped) == 1
    assert drawn.get(cv2.CAP_PROP_FRAME_COUNT) == 5 and drawn.get(cv2.CAP_PROP_FPS) == pytest.approx(rate / 2, 0.01)


def test_a_damaged_video_is_read_to_its_end_and_fails_the_command(run):
    code, _ = run("predict", "model", zero_some(write_video(Path("a.mp4"), 60)), "--out", "out", "--no-draw")
    (account,) = read("sources.json")
    assert code and f"{60 - account['images']} of its 60 frames" in account["problems"][0] and account["images"] > 50


def test_every_file_and_page_is_read_or_counted(capsys):
    for suffix in "jpg", "gif", "ppm", "avif":
        save(f"in/{suffix}.{suffix}")
    first, *rest = (Image.fromarray(numbered(number)) for number in range(3))
    first.save("in/pages.tif", save_all=True, append_images=rest)
    write(Path("in/raw.dng"), "x")
    write(Path("in/phone.HEIC"), b"\0\0\0\x18ftypheic")
    summary = varifocal.predict(detector, "in", out="out")
    assert (summary.images, summary.passed_over) == (7, 1) and "HEIC images are not read" in summary.skipped[0]
    assert "1 .dng" in capsys.readouterr().err and "images/pages.000002.jpg" in visible()


def test_names_never_clash_and_lead_back_to_their_sources():
    varifocal.predict(
        detector, [save("a/1.png"), save("b/1.png"), save("classes.png")], out="out", yolo=True, coco=True
    )
    names = {row["source"]: row["name"] for row in read("sources.json")}
    assert names == {"a/1.png": "1", "b/1.png": "1-2", "classes.png": "classes-2"}
    assert Path("out/labels/classes.txt").read_text().split() == detector.classes
    results = [(row["file_name"], row["category_name"]) for row in read("coco_results.json")]
    assert results == [(source, name) for source in names for name in detector.classes]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("--classes blue,red", ["red", "blue"]),
        ("--classes blue --classes green", ["green", "blue"]),
        ("--threshold green=0.9", ["red", "blue"]),
        ("--threshold 0.9 --threshold blue=0.1", ["red", "blue"]),
        ("--threshold green=0.9,blue=0.9", ["red"]),
        ("--max-detections 2 --agnostic", ["red", "green"]),
    ],
)
def test_the_commands_filters(run, options, labels):
    assert run("predict", "model", save("a.png"), "--out", "out", *options.split())[0] == 0
    assert [row["label"] for row in read("detections.json")] == labels


@pytest.mark.parametrize("value", ["0,4", "high", "cat=0.4"])
def test_a_threshold_that_is_not_clear_is_refused(run, value):
    assert run("predict", "model", save("a.png"), "--out", "out", "--threshold", value)[0].startswith("error: ")


def test_images_that_reach_the_limit_are_counted(capsys):
    summary = varifocal.predict(detector, [save("a.png", crowd()), save("b.png")], out="out", max_detections=50)
    assert (summary.capped, summary.detections) == (1, 53) and "1 of 2 images reached" in capsys.readouterr().err


@pytest.mark.parametrize("format", WRITERS)
def test_prelabels_load_as_data_with_the_doubtful_first(run, format):
    box = 16, 16, 48, 48
    save("in/a-sure.png", scene((box, (255, 0, 0))))
    save("in/b-empty.png", scene())
    save("in/c-unsure<i>.png", scene((box, (0, 102, 0))))
    save("in/d-near-miss.png", scene((box, (255, 0, 0)), ((64, 64, 96, 96), (0, 0, 51))))
    code, output = run("predict", "model", "in", "--out", "out", "--to", format)
    order = ["c-unsure", "b-empty", "d-near-miss", "a-sure"]
    page = Path("out/review.html").read_text()
    assert code == 0 and sorted(order, key=output.index) == order == sorted(order, key=page.index) and "<i>" not in page

    dataset = varifocal.load_dataset(shutil.copytree("out", "sent", ignore=shutil.ignore_patterns(".*")))
    (split,) = dataset.splits.values()
    names = {
        Path(split.paths[image]).name[0]: dataset.classes[label]
        for image, label in zip(split.box_images(), split.labels)
    }
    assert names == {"a": "red", "c": "green", "d": "red"} and len(split) == 4
    np.testing.assert_allclose(split.boxes, [box] * 3, atol=0.01)
    assert "already holds" in run("predict", "model", "in", "--out", "out", "--to", format)[0]


def test_prelabels_of_a_video_are_its_frames():
    summary = varifocal.predict(detector, write_video(Path("a.mp4"), 10), out="out", to="yolo", stride=5)
    assert {review.source for review in summary.review} == {"a.mp4, frame 0", "a.mp4, frame 5"}
    assert {"images/a.000005.jpg", "labels/a.000005.txt"} < visible()
    assert len(varifocal.load_dataset("out").splits["train"]) == 2


def test_a_format_that_is_only_read_is_refused_before_predicting():
    with pytest.raises(ValueError, match="no format named 'jsonl' to write"):
        varifocal.predict(detector, save("a.png"), out="out", to="jsonl")
    assert not Path("out").exists()


def test_check_says_that_it_passed_over_predicted_labels():
    varifocal.predict(detector, save("out/images/a.png"), out="out", yolo=True, draw=False)
    with pytest.raises(varifocal.DataError, match=r"passed over what `predict` wrote: .*labels"):
        varifocal.check("out")
