"""Writing a data set in another format."""

import os
import shutil
import tempfile
from pathlib import Path

from varifocal.data.checks import has_pictures
from varifocal.data.formats import FORMATS
from varifocal.data.loading import load_dataset
from varifocal.files import UniqueStems
from varifocal.records import DIFFICULT, DataError, Dataset


def convert(data: str | os.PathLike[str], *, to: str, out: str | os.PathLike[str]) -> Dataset:
    """Write the labels as `coco`, `voc`, `yolo` or `csv`, with copies of the images, to a new or empty folder."""
    if to not in FORMATS:
        raise ValueError(f"there is no format named {to!r}; choose from {', '.join(FORMATS)}")
    out = Path(out).resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} already holds something; choose a new or empty folder")
    dataset = load_dataset(data)
    if not dataset.splits or (to == "yolo" and not all(map(has_pictures, dataset.splits.values()))):
        raise DataError("; ".join([f"{data}: the images are needed, but none can be read", *dataset.remarks()]))
    if to == "yolo" and (count := sum((split.kinds == DIFFICULT).sum() for split in dataset.splits.values())):
        dataset.notes.append(f"YOLO cannot mark a box as difficult, so {count} became ordinary boxes")

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:  # so that a failure leaves no half set
        images = {}
        for name, split in dataset.splits.items():
            folder, stems = f"images/{name}" if dataset.has_splits else "images", UniqueStems()
            images[name] = [f"{folder}/{stems.of(path)}{Path(path).suffix}" for path in split.paths]
            Path(scratch, folder).mkdir(parents=True)
            for source, copy in zip(split.paths, images[name]) if has_pictures(split) else ():
                shutil.copyfile(source, Path(scratch, copy))
        FORMATS[to].write(dataset, images, Path(scratch))
        for entry in Path(scratch).iterdir():
            entry.rename(out / entry.name)
    return dataset
