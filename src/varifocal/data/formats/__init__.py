"""The tables of label formats.

A reader takes a `Reading` and gives `Labels`. A writer takes a data set, the copied images of each split relative to
`out`, and `out`.
"""

from varifocal.data.formats import coco, cvat, jsonl, label_studio, labelme, table, voc, yolo

READERS = {
    "coco": coco.read,
    "voc": voc.read,
    "yolo": yolo.read,
    "csv": table.read,
    "labelme": labelme.read,
    "cvat": cvat.read,
    "label-studio": label_studio.read,
    "jsonl": jsonl.read,
}
WRITERS = {
    "coco": coco.write,
    "voc": voc.write,
    "yolo": yolo.write,
    "csv": table.write,
    "labelme": labelme.write,
    "cvat": cvat.write,
    "label-studio": label_studio.write,
}
