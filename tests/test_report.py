import csv
import html
import json
import os
import re
import shutil
import subprocess
from copy import replace

import numpy as np
import pytest
from helpers import write
from PIL import Image

import varifocal
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.evaluation.scored import Scored
from varifocal.report.charts import confusion
from varifocal.report.inside import look_inside
from varifocal.report.suspects import find_suspects

NAMES = ["<script>alert(1)</script>", "$x_{$ & $y", '=cmd|"caf\u00e9"', "_\u732b{{7*7}}"]


@pytest.fixture(scope="module")
def page(trained, tmp_path_factory):
    data = shutil.copytree(trained / "data", tmp_path_factory.mktemp("report") / "data")
    write(data / "classes.txt", "\n".join(NAMES))
    for path in data.glob("*/val/*"):
        path.rename(path.with_name(f"$a&amp;{path.name}"))
    for path in sorted(data.glob("labels/val/*"))[::2]:  # so that every class has suspects
        path.write_text("")
    detector = varifocal.load(trained)
    renamed = replace(detector, metadata=replace(detector.metadata, classes=NAMES))
    varifocal.evaluate(renamed, data, report=data / "report.html")
    return data / "report.html"


def test_names_stay_text(page):
    text = page.read_text("utf-8")
    assert "<script" not in text and all(name in html.unescape(text) for name in [*NAMES, "$a&amp;00"])
    with page.with_name("report-suspects.csv").open(encoding="utf-8-sig") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {NAMES[0], f"'{NAMES[2]}"} < set(cells) and not any(cell.startswith("=") for cell in cells)


def test_suspects_cover_the_training_split_with_copies_counted_once_and_no_absolute_path(trained, tmp_path):
    data = shutil.copytree(trained / "data", tmp_path / "data")
    for path in data.glob("*/*/*"):
        if int(path.stem) >= 10:
            path.unlink()
    write(data / "labels/train/0001.txt", "")
    for name in "copy", "again":
        Image.open(data / "images/train/0001.jpg").save(data / f"images/train/{name}.png")
        write(data / f"labels/train/{name}.txt", "")
    varifocal.evaluate(trained, data, report=tmp_path / "report.html")
    table = (tmp_path / "report-suspects.csv").read_text("utf-8-sig")
    rows = [row for row in csv.DictReader(table.splitlines()) if re.search("train/(0001|copy|again)", row["in_image"])]
    strongest = [row for row in rows if row["detected"] == rows[0]["detected"]]
    assert len({row["in_image"] for row in strongest}) == 1
    assert [rows[0][name] for name in ("fault", "split", "copies")] == ["no label", "train", "2"]
    assert tmp_path.name not in table + (tmp_path / "report.html").read_text("utf-8")


def test_only_an_unchanged_report_of_evaluate_is_replaced(shapes, trained, tmp_path):
    results = write(tmp_path / "results.json", "[]")
    for _ in range(2):
        varifocal.evaluate(results, shapes, report=tmp_path / "a.html")
    write(tmp_path / "a-suspects.csv", "ticked off")
    write(tmp_path / "b-suspects.csv", "mine")
    for report in tmp_path / "a.html", tmp_path / "b.html", trained / "report.html":
        with pytest.raises(FileExistsError):
            varifocal.evaluate(results, shapes, report=report)
    assert (tmp_path / "a-suspects.csv").read_text() == "ticked off" and not (tmp_path / "b.html").exists()


def test_the_confusion_matrix(shapes):
    split = varifocal.load_dataset(shapes).splits["train"].subset([0, 1, 2, 3])
    split = replace(split, labels=np.arange(len(split.boxes)) % 2)
    scores = np.full(len(split.boxes), 0.8)
    found = Scored(split.box_images(), split.boxes.copy(), scores, split.labels.copy(), scores)
    found.labels[0] = 1
    found.boxes[1] += 500
    counts = [[count for count, _ in row] for row in confusion(split, ["a", "b"], found)["rows"]]
    first, second = np.bincount(split.labels)
    assert counts == [[first - 1, 1, 0], [0, second - 1, 1], [0, 1, 0]]


def test_opens_in_chromium_without_errors_or_requests(page, trained, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["headless", "no-first-run", "enable-logging=stderr", "dump-dom", f"user-data-dir={tmp_path}"]
    flags += [f"disable-{part}" for part in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for path in page, trained / "report.html":
        result = subprocess.run(
            [chromium, *(f"--{f}" for f in flags), path.as_uri()], capture_output=True, text=True, timeout=90
        )
        # The page's policy forbids every request, and a refused one is logged to the console.
        assert "default-src 'none'" in result.stdout and "CONSOLE" not in result.stderr
        assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)"', result.stdout))
        assert all(part in result.stdout for part in ("Findings", "Confusion matrix", "The worst images", "The star"))
    assert "Training" in result.stdout


@pytest.mark.parametrize("classes, results", [(1, 0), (1, 30), (300, 600)])
def test_a_results_file_needs_no_model_or_pictures(tmp_path, classes, results):
    boxes = [
        {"image_id": i % 9, "category_id": i % classes, "bbox": [i, i, 30, 30], "score": 0.9 - i / 1e3}
        for i in range(600)
    ]
    truth = {"images": [{"id": i, "file_name": f"{i}.jpg"} for i in range(9)], "annotations": boxes}
    files = write(tmp_path / "r.json", json.dumps(boxes[:results])), write(tmp_path / "t.json", json.dumps(truth))
    varifocal.evaluate(*files, report=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "Confusion matrix" in text and "Inside the model" not in text and len(text) < 500_000


def test_the_look_inside(trained):
    evaluation = run_evaluation(trained, trained / "data", None, None)
    inside = look_inside(evaluation)
    assert inside.oracle_ap > inside.ap > 0.1
    assert inside.easy_shares["locations"] > inside.easy_shares["cross_entropy"] > inside.easy_shares["used"] > 0
    assert all(each.dropped_iou >= each.kept_iou + 0.1 for each in inside.lost)
    assert np.array_equal(inside.star.points[[0, 8]].ravel(), inside.star.first)


def test_planted_mistakes_come_first(shapes):
    split = varifocal.load_dataset(shapes).splits["train"]
    scores = np.full(len(split.boxes), 0.8)
    found = Scored(split.box_images(), split.boxes, scores, split.labels, scores)
    labels = split.labels.copy()
    boxes = split.boxes.copy()
    labels[3] = (labels[3] + 1) % 4
    boxes[10] = [900, 900, 910, 910]
    suspects = find_suspects(replace(split, labels=labels, boxes=boxes), found, np.full(4, 0.5))
    expected = [("another class", split.boxes[3]), ("no label", split.boxes[10]), ("nothing seen", boxes[10])]
    assert [(s.fault, s.box.tolist()) for s in suspects] == [(fault, box.tolist()) for fault, box in expected]
