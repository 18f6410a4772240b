"""The one call into hotcoco, on plain arrays.

hotcoco's pool of threads does not survive a fork, and a forked child would wait on it for ever. Such a child runs this
file as a program instead, which is why it imports nothing of ours.
"""

import io
import os
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import hotcoco
import numpy as np

type Arrays = Mapping[str, Any]

ERROR_KINDS = ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")  # TIDE's


def score(inputs: Arrays) -> Arrays:
    if _pool_owner() == os.getpid():
        return _score_here(inputs)
    result = subprocess.run([sys.executable, "-P", __file__], input=_pack(inputs), stdout=subprocess.PIPE, check=True)
    return _unpack(result.stdout)


@cache
def _pool_owner() -> int:
    """The process that was the first to score."""
    return os.getpid()


def _score_here(inputs: Arrays) -> Arrays:
    images = [{"id": number, "file_name": "", "width": 0, "height": 0} for number in range(1, inputs["images"] + 1)]
    categories = [{"id": number, "name": str(number)} for number in range(1, inputs["categories"] + 1)]
    truth = hotcoco.COCO.from_arrays(
        images,
        categories,
        inputs["image_ids"],
        inputs["category_ids"],
        inputs["boxes"],
        area=inputs["areas"],
        iscrowd=inputs["is_crowd"],
    )
    detections = truth.load_res(inputs["detections"] if len(inputs["detections"]) else [])
    evaluator = hotcoco.COCOeval(truth, detections, "bbox")
    params = evaluator.params
    params.max_dets = [1, 10, int(inputs["max_detections"])]
    evaluator.params = params
    evaluator.evaluate()
    evaluator.accumulate()

    accumulated: Any = evaluator.eval
    outputs = {"precision": np.asarray(accumulated["precision"])[..., -1], "recall": np.asarray(accumulated["recall"])}
    if inputs["with_errors"]:
        errors = evaluator.tide_errors()
        outputs["lost_ap"] = np.array([errors["delta_ap"][kind] for kind in ERROR_KINDS])
        outputs["error_counts"] = np.array([errors["counts"][kind] for kind in ERROR_KINDS])
    return outputs


def _pack(arrays: Arrays) -> bytes:
    contents = io.BytesIO()
    np.savez(contents, **arrays)
    return contents.getvalue()


def _unpack(contents: bytes) -> Arrays:
    return dict(np.load(io.BytesIO(contents)))


if __name__ == "__main__":
    sys.stdout.buffer.write(_pack(_score_here(_unpack(sys.stdin.buffer.read()))))
