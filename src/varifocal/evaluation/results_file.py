"""Any detector's COCO results, in the terms of one split."""

from pathlib import Path

import numpy as np

from varifocal.console import say
from varifocal.data.formats.coco import read_results
from varifocal.data.names import key, listed, stem
from varifocal.evaluation.scored import Scored
from varifocal.records import DataError, Id, Split


def from_results(path: Path, split: Split) -> Scored:
    results = read_results(path)
    by_name = {key(stem(file.replace("\\", "/"))): image for image, file in enumerate(split.paths)}
    by_name = by_name if len(by_name) == len(split) else {}
    by_id = {str(image_id): image for image, image_id in enumerate(split.ids)}
    categories = {str(category): label for category, label in split.categories.items()}

    def image_of(image_id: Id, file_name: str | None) -> int | None:
        if file_name and by_name:
            return by_name.get(key(stem(file_name.replace("\\", "/"))))
        named = by_name.get(key(str(image_id)), by_name.get(key(stem(str(image_id)))))
        return named if isinstance(image_id, str) and named is not None else by_id.get(str(image_id), named)

    names = [(result.image_id, result.file_name) for result in results]
    images = {name: image_of(*name) for name in dict.fromkeys(names)}
    if strangers := [str(file or image_id) for (image_id, file), image in images.items() if image is None]:
        raise DataError(f"{path}: it has results for images that are not in this split: {listed(strangers)}")
    labels = np.array([categories.get(str(result.category_id), -1) for result in results], np.int64)
    if unknown := sorted({str(results[row].category_id) for row in np.flatnonzero(labels < 0)}):
        if (labels < 0).all():
            raise DataError(
                f"{path}: its category ids ({listed(unknown)}) are not the data's ({listed([*categories])})"
            )
        say(f"ignored the results for category ids that the data does not have: {listed(unknown)}")
    boxes = np.array([result.bbox for result in results]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores = np.array([result.score for result in results])
    found = Scored(np.array([images[name] for name in names], np.int64), boxes, scores, labels, scores * np.nan)
    return found.where(labels >= 0).sorted()
