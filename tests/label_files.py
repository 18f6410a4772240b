"""Small data sets for the tests of reading. Every image is 100 by 50, and most hold the two `BOXES`."""

import json
from pathlib import Path

from helpers import write, write_image

from varifocal import load_dataset

BOXES = [("cat", [10, 5, 30, 25]), ("dog", [50, 10, 90.5, 40])]
YOLO = "0 0.2 0.3 0.2 0.4\n1 0.7025 0.5 0.405 0.6\n"


def contents(path, **options):
    """{split: [boxes of each image]}"""
    dataset = load_dataset(path, **options)
    return {
        name: [
            [
                (dataset.classes[label], box)
                for label, box in zip(split.labels[rows], split.boxes[rows].round(3).tolist())
            ]
            for rows in map(split.rows, range(len(split)))
        ]
        for name, split in dataset.splits.items()
    }


def coco(name="a.jpg", ids=(1, 90), **changes):
    annotations = [
        {"image_id": 7, "category_id": i, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for i, (_, (x1, y1, x2, y2)) in zip(ids, BOXES)
    ]
    categories = sorted(({"id": i, "name": title} for i, (title, _) in zip(ids, BOXES)), key=lambda c: c["id"])
    document = {"images": [{"id": 7, "file_name": name}], "annotations": annotations, "categories": categories}
    return json.dumps(document | changes)


def voc(name="a.jpg", extra="", size=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{n}</name>{extra}<bndbox>{corners.format(*b)}</bndbox></object>" for n, b in BOXES
    )
    return f"<annotation><filename>{name}</filename>{size}{objects}</annotation>"


def table(name="a.jpg"):
    return f"filename,class,xmin,ymin,xmax,ymax\n{name},cat,10,5,30,25\n{name},dog,50,10,90.5,40\n"


def build(root, files):
    for name, text in files.items():
        write_image(root / name) if text is None else write(root / name, text)
    return root


def each_split(folders, files):
    return {name.format(folder): text for folder in folders for name, text in files.items()}


def names_by_split(path, **options):
    splits = load_dataset(path, **options).splits
    return {name: [Path(each).stem for each in split.paths] for name, split in splits.items()}
