"""Each layout or spelling below holds the same two boxes, unless it is broken."""

import numpy as np
import pytest
import yaml
from label_files import BOXES, YOLO, build, coco, contents, each_split, table, voc

from varifocal import DataError, load_dataset

PART = "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
ONE_PART = [
    {"a.jpg": None, "labels.json": coco(), "package.json": "{}", "results.json": "[]"},
    {"images/a.jpg": None, "labels.json": "\ufeff" + coco("C:\\old\\images\\a.jpg", ids=(0, 1))},
    {"caf\u00e9 1.JPG": None, "._a.jpg": "junk", "labels.json": coco("cafe\u0301 1.jpg", ids=("x", "y"))},
    {"val2017/07.jpg": None, "lvis.json": coco(images=[{"id": 7, "coco_url": "http://example.org/val2017/07.jpg"}])},
    {"a.jpg": None, "a.xml": "<!DOCTYPE annotation>" + voc()},
    {"a.jpg": None, "a.xml": voc("renamed.jpg", PART), "._a.xml": "junk", "__MACOSX/b.xml": "junk"},
    {"JPEGImages/a.png": None, "Annotations/a.xml": "\n" + voc(size="<size><width>0</width><height/></size>")},
    {"img/b.jpg": None, "xml/a.xml": voc("b.jpg").replace("90.5", " 90,5 ").encode("utf-16")},
    {"a.jpg": None, "a.txt": YOLO, "classes.txt": "cat\r\ndog\r\n\r\n"},
    {"images/a.JPG": None, "labels/a.txt": "\ufeff" + YOLO.replace(" ", "\t"), "labels/classes.txt": "cat\ndog"},
    {"images/a.jpg": None, "labels/a.txt": YOLO.replace(".", ","), "data.yaml": "names:\n  1: dog\n  0: cat"},
    {"a.jpg": None, "a.txt": "0 .1 .1 .3 .1 .2 .5\n\n" + YOLO[18:].replace(" ", ","), "obj.names": "cat\ndog"},
    {"a.jpg": None, "boxes.csv": table(), "results.csv": "epoch,loss\n1,2"},
    {"a.jpg": None, "a.xml": voc(), "boxes.csv": table()},
]
TABLES = [
    "\ufeffBoxes of May\n\nYMAX;X Max;y_min;xmin;Label;Image\n25;30;5;10;cat;a.jpg\n;;;;;\n40;90,5;10;50;dog;a.jpg\n",
    "file\tx\ty\twidth\theight\tclass\na\t10\t5\t20\t20\tcat\r\na\t50\t10\t40.5\t30\tdog",
    "filename, width, height, class, xmin, ymin, xmax, ymax\n"
    "a.jpg, 100, 50, cat, 10, 5, 30, 25\na.jpg,100,50,dog,50,10,90.5,40",
    "image,width,height,x,y,w,h,label\na.jpg,100,50,10,5,20,20,cat\na.jpg,100,50,50,10,40.5,30,dog",
    'image_id,width,height,bbox,class\na,100,50,"[10, 5, 20, 20]",cat\na,100,50,"[50, 10, 40.5, 30]",dog',
    "image,class,x_center,y_center,width,height\na.jpg,cat,0.2,0.3,0.2,0.4\na.jpg,dog,0.7025,0.5,0.405,0.6",
    table().replace("90.5", '"90,5"'),
]


@pytest.mark.parametrize("files", ONE_PART + [{"images/a.jpg": None, "boxes.csv": text} for text in TABLES])
def test_one_part(tmp_path, files):
    assert contents(build(tmp_path, files)) == {"train": [BOXES]}
    assert not load_dataset(tmp_path).has_splits


USUAL = ("train", "valid", "test")
NAMES = "names: [cat, dog]\n"
SPLIT_UP = [
    each_split(USUAL, {"{}/a.jpg": None, "{}/_annotations.coco.json": coco()})
    | {"valid/_annotations.coco.json": coco(ids=(2, 1))},
    each_split(("train2017", "val2017", "test2017"), {"{}/a.jpg": None, "annotations/instances_{}.json": coco()})
    | {"annotations/captions_val2017.json": coco()},
    each_split(("Train", "Validation", "Testing"), {"{}/a.jpg": None, "{}/a.xml": voc()}),
    {
        f"V/ImageSets/Main/{s}.txt": n
        for s, n in {"train": "a", "val": "b\r\n", "test": "c", "trainval": "a\nb", "cat_val": "a 1"}.items()
    }
    | each_split("abc", {"V/JPEGImages/{}.jpg": None, "V/Annotations/{}.xml": voc()}),
    each_split(USUAL, {"{}/images/a.jpg": None, "{}/labels/a.txt": YOLO})
    | {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images"},
    each_split("xyz", {"images/{}/a.jpg": None, "labels/{}/a.txt": YOLO})
    | {"set.yml": NAMES + "path: ../datasets/gone\ntrain: images\\x\nval: [/content/set/images/y]\ntest: ./images/z/"},
    each_split("abc", {"obj/{}.jpg": None, "obj/{}.txt": YOLO})
    | {"obj.names": "cat\ndog", "train.txt": "data/obj/a.jpg", "valid.txt": "data\\obj\\b.jpg", "test.txt": "c.jpg"},
    each_split(USUAL, {"images/{}/a.jpg": None, "labels/{}/a.txt": YOLO, "labels/{}/classes.txt": "cat\ndog"})
    | {"labels/valid/classes.txt": "dog\ncat", "labels/valid/a.txt": "1" + YOLO[1:18] + "0" + YOLO[19:]},
    each_split(USUAL, {"images/{}/a.jpg": None, "{}_labels.csv": table()}) | {"all.csv": table()},
]


@pytest.mark.parametrize("files", SPLIT_UP)
def test_splits(tmp_path, files):
    root = build(tmp_path / "test", files)  # the data folder's own name says nothing about the splits in it
    assert contents(root) == {"train": [BOXES], "val": [BOXES], "test": [BOXES]}
    assert len({split.paths[0] for split in load_dataset(root).splits.values()}) == 3
    for path in root.rglob("*"):
        name = str(path.relative_to(root)).lower()
        if path.is_file() and path.name != "test.txt" and ("test" in name or "/z/" in name or path.stem == "c"):
            path.write_bytes(path.read_bytes()[:-9] + b"\xff broken")
    assert contents(root, with_test=False) == {"train": [BOXES], "val": [BOXES]}


@pytest.mark.parametrize("videos", [2, 40])
@pytest.mark.parametrize("layout", ["table", "mirrored", "beside", "listed"])
def test_frames_of_one_name_keep_their_own_labels(tmp_path, videos, layout):
    names = [f"video{number}" for number in range(videos)]
    images = "{}/img/1.jpg" if layout in ("table", "beside") else "JPEGImages/{}/1.jpg"
    files = each_split(names, {images: None})
    if layout == "table":
        rows = [f"data/{images.format(name)},{name},1,1,9,9" for name in names]
        files["labels/all.csv"] = "\n".join([table().splitlines()[0], *rows])
    else:
        labels = "{}/xml/1.xml" if layout == "beside" else "Annotations/{}/1.xml"
        files |= {labels.format(name): voc("1.jpg").replace("cat", name).replace("dog", name) for name in names}
    if layout == "listed":
        files["ImageSets/Main/train.txt"] = "\n".join(f"{name}/1" for name in names)
    dataset = load_dataset(build(tmp_path, files))
    split = dataset.splits["train"]
    labelled = [dataset.classes[label] for label in split.labels[split.starts[:-1]]]
    assert sorted(labelled) == sorted(names) and split.paths == [str(tmp_path / images.format(n)) for n in labelled]


def test_a_listed_frame_without_labels_is_background(tmp_path):
    files = {"Annotations/x/1.xml": voc("1.jpg"), "ImageSets/Main/train.txt": "x/1\nJPEGImages/y/1.jpg"}
    assert contents(build(tmp_path, files | each_split("xy", {"JPEGImages/{}/1.jpg": None}))) == {"train": [BOXES, []]}


def test_a_file_of_everything_does_not_bring_the_test_images_into_training(tmp_path):
    both = table("a.jpg") + table("b.jpg").split("\n", 1)[1]
    build(tmp_path, {"a.jpg": None, "b.jpg": None, "all.csv": both, "test.csv": table("b.jpg")})
    assert load_dataset(tmp_path, with_test=False).splits["train"].paths == [str(tmp_path / "a.jpg")]


def test_a_lone_file_loads_alone(tmp_path):
    build(tmp_path, {"images/a.jpg": None, "labels/val.json": coco(), "labels/train.json": coco()})
    assert contents(tmp_path / "labels/val.json") == {"val": [BOXES]}
    assert load_dataset(tmp_path / "labels/val.json").category_ids() == [1, 90]


def test_background_images(tmp_path):
    build(tmp_path / "y", {"images/a.jpg": None, "images/b.jpg": None, "labels/a.txt": YOLO, "data.yaml": NAMES})
    build(tmp_path / "c", {"a.jpg": None, "b.jpg": None, "t.csv": table() + "b.jpg,,,,,\n"})
    assert contents(tmp_path / "y") == contents(tmp_path / "c") == {"train": [BOXES, []]}


def test_yaml_names_stay_text(tmp_path):
    build(tmp_path, {"a.jpg": None, "a.txt": YOLO, "data.yaml": "names: [no, 007]"})
    assert load_dataset(tmp_path).classes == ["no", "007"] != yaml.safe_load("[no, 007]")


BOMB = '<!DOCTYPE annotation [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]>' + voc("&b;")


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.txt": YOLO + "0 20 15 20 20"}, r"a.txt, line 3: 20 looks like pixels"),
        ({"a.txt": YOLO + "0 0.1 0.1 0.1"}, r"a.txt, line 3: expected a class and 4 numbers"),
        ({"a.txt": YOLO, "classes.txt": "cat"}, r"a.txt, line 2: there is no class 1"),
        ({"a.txt": YOLO, "data.yaml": "names: [cat"}, r"data.yaml: not valid YAML"),
        ({"a.xml": BOMB}, r"a.xml: it declares XML entities"),
        ({"a.xml": BOMB.encode("utf-16")}, r"a.xml: it declares XML entities"),
        ({"x/a.xml": voc(), "y/a.xml": voc(), "ImageSets/train.txt": "a"}, r"train.txt: a could be .*x.a.xml, "),
        ({"a.xml": voc()[:-5]}, r"a.xml: not well-formed XML.*line 1"),
        ({"a.xml": voc().replace("90.5", "wide")}, r"a.xml: <xmax> should be a number, not 'wide'"),
        ({"l.json": "\n" + coco()[:-9]}, r"l.json, line 2: .*truncated"),
        ({"l.json": coco(categories=[{"id": 1, "name": "cat"}])}, r"l.json: .* not listed: 90"),
        ({"l.json": coco(images=[{"id": 7, "file_name": "a.jpg"}] * 2)}, r"image id 7 is listed more than once"),
        ({"t.csv": table().replace("90.5", '"1,905"')}, r"t.csv, line 3: xmax '1,905' may be a decimal"),
        ({"t.csv": table().replace("90.5", '"1,290.5"').replace(",40", ',"1,400"')}, r"line 3: ymax '1,400' may be"),
        ({"t.csv": table().replace("90.5", "90,5")}, r"t.csv, line 3: more values than the header"),
        ({"t.csv": table().replace("dog", "b\xe4r").encode("latin-1")}, r"t.csv, line 3: not UTF-8"),
        ({"t.csv": "a.jpg,cat,1,2,3,4"}, r"t.csv: no header row"),
        ({"t.csv": table("b.jpg"), "x/b.jpg": None, "y/b.jpg": None}, r"b.jpg could be the image in"),
        ({}, r"found no labelled images"),
    ],
)
def test_a_broken_file_is_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_dataset(build(tmp_path, files | {"a.jpg": None}))


@pytest.mark.parametrize(
    "name, expected",
    [
        ("bccd", [(205, 2805), (87, 1138), (72, 945)]),
        ("bccd-boxes.csv", [(364, 4888)]),
        ("aquarium", [(448, 3324), (127, 909), (63, 584)]),
        ("chess", [(202, 2108), (58, 386), (29, 376)]),
        ("coco-eval", [(100, 839)]),
        ("layouts/coco", [(1, 1), (1, 2)]),
        ("layouts/coco-flat", [(2, 2)]),
        ("layouts/darknet", [(1, 2)]),
        ("layouts/roboflow-coco", [(2, 2), (1, 2)]),
        ("layouts/roboflow-voc", [(2, 2), (1, 2)]),
        ("layouts/roboflow-yolo", [(2, 2), (1, 2)]),
        ("layouts/voc", [(1, 2), (1, 0)]),
        ("layouts/voc-flat", [(1, 2)]),
        ("layouts/yolo-names", [(1, 2), (1, 2)]),
    ],
)
def test_real_data_sets(shared, name, expected):
    dataset = load_dataset(shared / "data" / name)
    images, boxes = np.transpose(expected)
    dropped = sum(problem.number for problem in dataset.problems if problem.message.startswith("dropped"))
    assert [len(split) for split in dataset.splits.values()] == images.tolist()
    assert sum(len(split.boxes) for split in dataset.splits.values()) + dropped == boxes.sum() and dropped <= 2
