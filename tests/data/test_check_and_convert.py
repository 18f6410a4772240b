import json
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import python, write, write_image
from PIL import Image

import varifocal
from varifocal.data.formats import WRITERS
from varifocal.records import CROWD


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_fault_is_named_and_counted(tmp_path):
    for name in "train/a", "train/cut", "train/halved", "val/v":
        write_image(tmp_path / f"{name}.jpg", (400, 200))
    write(tmp_path / "train/cut.jpg", (tmp_path / "train/cut.jpg").read_bytes()[:-900])
    shutil.copy(tmp_path / "train/a.jpg", tmp_path / "val/copy.jpg")
    header = "file,class,xmin,ymin,xmax,ymax,width,height\n"
    good = "cat,10,10,90,90"
    faults = [
        good,
        good,
        "cat,5,5,5,9",
        "cat,9,5,5,9",
        "cat,nan,5,9,9",
        "cat,500,5,600,9",
        "Cat,-3,5,50,90",
        "cat,1,1,2,2",
    ]
    rows = [f"a.jpg,{fault}" for fault in faults] + [
        f"gone.jpg,{good}",
        f"cut.jpg,{good}",
        f"halved.jpg,{good},800,400",
    ]
    write(tmp_path / "train.csv", header + "\n".join(rows))
    write(tmp_path / "val.csv", header + f"v.jpg,{good}\ncopy.jpg,{good}")
    before = snapshot(tmp_path)
    result = varifocal.check(tmp_path, size=256)
    found = Counter()
    for problem in result["problems"]:
        found[problem["kind"], Path(problem["file"]).name] += problem["number"]
    assert found == {
        ("duplicate box", "train.csv"): 1,
        ("empty box", "train.csv"): 2,
        ("inverted box", "train.csv"): 1,
        ("box outside its image", "train.csv"): 1,
        ("box partly outside its image", "train.csv"): 1,
        ("object too small to learn", "a.jpg"): 2,
        ("missing image", "gone.jpg"): 1,
        ("unreadable image", "cut.jpg"): 1,
        ("wrong image size", "halved.jpg"): 1,
        ("image in two splits", "copy.jpg"): 1,
        ("similar class names", tmp_path.name): 1,
        ("class missing from a split", tmp_path.name): 1,
    }
    assert [(split["images"], split["boxes"]) for split in result["splits"].values()] == [(2, 5), (2, 2)]
    assert varifocal.load_dataset(tmp_path).splits["train"].boxes[[2, -1]].tolist() == [[0, 5, 50, 90], [5, 5, 45, 45]]
    assert snapshot(tmp_path) == before


def test_yolo_overshoot_is_clipped_and_counted(tmp_path):
    write_image(tmp_path / "a.jpg", (100, 500))
    write(tmp_path / "a.txt", "0 0.5 0.5 0.5 1.0004")
    dataset = varifocal.load_dataset(tmp_path)
    assert dataset.splits["train"].boxes.tolist() == [[25, 0, 75, 500]] and len(dataset.problems) == 1


def labelled(dataset):
    """Comparable whatever the order of images and classes."""
    rows = [
        (name, Path(split.paths[image]).read_bytes(), dataset.classes[label], kind == CROWD, box)
        for name, split in dataset.splits.items()
        for image, label, kind, box in zip(split.box_images(), split.labels, split.kinds, split.boxes.tolist())
    ]
    rows.sort(key=lambda row: (*row[:4], np.dot(row[4], np.sqrt([2, 3, 5, 7]))))
    return [len(split) for split in dataset.splits.values()], [row[:4] for row in rows], [row[4] for row in rows]


def assert_round_trip(source, formats, folder):
    *expected, boxes = labelled(varifocal.load_dataset(source))
    for step, name in enumerate(formats):
        varifocal.convert(source, to=name, out=(source := folder / f"step{step}"))
        dataset = varifocal.load_dataset(source)
        *found, moved = labelled(dataset)
        assert found == expected and dataset.format == name
        np.testing.assert_allclose(moved, boxes, atol=0.01)


@pytest.fixture
def awkward(tmp_path):
    names = ["=1+1", 'b\u00e4r; <b>&"x"', "no", "'-x"]
    rng = np.random.default_rng(0)
    files = ["x/a.jpg", "y/a.jpg", "y/A.png", "x/two words.v2.jpg", "x/empty.jpg"]
    for split in "train", "val":
        for file in files:
            write_image(tmp_path / "data" / split / file, (3001, 17))
        annotations = [
            {
                "image_id": i % 4,
                "category_id": i % 4,
                "iscrowd": i == 5,
                "bbox": (rng.random(4) * [1500, 8, 1500, 8]).tolist(),
            }
            for i in range(9)
        ]
        document = {
            "images": [{"id": i, "file_name": file} for i, file in enumerate(files)],
            "annotations": annotations,
            "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
        }
        write(tmp_path / "data" / split / "labels.json", json.dumps(document))
    return tmp_path / "data"


@pytest.mark.parametrize("formats", [list(WRITERS), list(reversed(WRITERS))])
def test_round_trips(awkward, tmp_path, formats):
    assert_round_trip(awkward, formats, tmp_path)


@pytest.mark.parametrize("name", ["bccd", "aquarium", "chess", "bccd-boxes.csv", "layouts/voc", "layouts/darknet"])
def test_round_trips_of_real_data(shared, tmp_path, name):
    assert_round_trip(shared / "data" / name, ["yolo", "csv", "voc", "coco"], tmp_path)


def test_names_stay_text_and_nothing_is_written_over(awkward, tmp_path):
    varifocal.convert(awkward, to="csv", out=tmp_path / "out")
    text = (tmp_path / "out/train.csv").read_text("utf-8-sig")
    assert '"\'=1+1"' in text and '"=' not in text
    with pytest.raises(FileExistsError):
        varifocal.convert(awkward, to="voc", out=tmp_path / "out")


def test_a_stopped_conversion_leaves_nothing_and_can_be_repeated(awkward, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setitem(WRITERS, "voc", lambda *_: signal.raise_signal(signal.SIGTERM))
        varifocal.convert(awkward, to="voc", out=tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.jpg"))
    varifocal.convert(awkward, to="voc", out=tmp_path / "out")
    assert labelled(varifocal.load_dataset(tmp_path / "out"))[:2] == labelled(varifocal.load_dataset(awkward))[:2]


def test_a_leak_is_reported_and_a_fresh_split_has_none(shapes, tmp_path, run):
    data = shutil.copytree(shapes, tmp_path / "data")
    for name in "0000", "0001", "0002":
        Image.open(data / f"images/train/{name}.jpg").save(data / f"images/val/copy{name}.jpg", quality=60)
        shutil.copy(data / f"labels/train/{name}.txt", data / f"labels/val/copy{name}.txt")
    assert varifocal.check(data)["leaks"] == {"val": 3, "test": 0}
    assert run("convert", data, "--to", "coco", "--out", tmp_path / "out", "--resplit", "60,20,20")[0] == 0
    result = varifocal.check(tmp_path / "out")
    assert result["leaks"] == {"val": 0, "test": 0}
    assert sum(split["images"] for split in result["splits"].values()) == 29


def test_the_data_commands_do_not_load_torch(shapes, tmp_path):
    calls = f"varifocal.check({str(shapes)!r}); varifocal.convert({str(shapes)!r}, to='coco', out={str(tmp_path)!r})"
    python("-c", f"import sys, varifocal.cli; {calls}; assert 'torch' not in sys.modules")
