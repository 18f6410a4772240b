"""Loading a generated COCO file beside pycocotools. Scale 1 has train2017's 118k images and 860k boxes.

The file has no segmentations, which our parser would skip and pycocotools would not, and no pictures. Linux only.

python benchmarks/loading.py [SCALE...]
"""

import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from footprint import fresh_process
from timing import heading, ratio, row

LOAD = """
import contextlib, re, time
from pathlib import Path
{imports}
status = lambda key: int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024
before, start = status("VmRSS"), time.perf_counter()
with contextlib.redirect_stdout(None):
    loaded = load({path!r})
print(time.perf_counter() - start, status("VmRSS") - before, status("VmHWM") - before)
"""
LOADERS = "from varifocal import load_dataset as load", "from pycocotools.coco import COCO as load"


def generate(path, scale):
    rng = np.random.default_rng(0)
    images = int(118_000 * scale)
    count = int(860_000 * scale)
    boxes = (rng.random((count, 4)) * [400, 300, 230, 170] + 2).round(2).tolist()
    owners = rng.integers(images, size=count).tolist()
    classes = rng.integers(80, size=count).tolist()
    document = {
        "images": [{"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480} for i in range(images)],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": label,
                "bbox": box,
                "area": round(box[2] * box[3], 2),
                "iscrowd": 0,
            }
            for i, (image, label, box) in enumerate(zip(owners, classes, boxes))
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
    }
    path.write_bytes(msgspec.json.encode(document))


if __name__ == "__main__":
    heading("Loading COCO labels", "Scale", "Ours, s", "vs pycocotools", "Held, MB", "Peak, MB", "pycocotools held, MB")
    for scale in sys.argv[1:] or ["1"]:
        with tempfile.TemporaryDirectory() as folder:
            generate(path := Path(folder, "labels.json"), float(scale))
            ours, theirs = (fresh_process(LOAD.format(imports=line, path=str(path))) for line in LOADERS)
        row(scale, ours[0], ratio(theirs[0], ours[0]), *map(round, (ours[1], ours[2], theirs[1])))
