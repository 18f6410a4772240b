"""The table of label formats, the preferred first.

Each module has `sources(tree)`, the files that look like its own; `read(tree, sources)`; and
`write(dataset, images, out)`, where `images` gives the copied images of each split, relative to `out`.
"""

from varifocal.data.formats import coco, table, voc, yolo

FORMATS = {"coco": coco, "voc": voc, "yolo": yolo, "csv": table}
