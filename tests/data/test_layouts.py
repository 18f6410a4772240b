"""Which files are read, for which split and which image, and the account of the rest."""

import json

import pytest
import yaml
from label_files import BOXES, YOLO, build, coco, contents, each_split, names_by_split, table, voc

import varifocal
from varifocal import DataError, load_dataset

HEADER, *ROWS = table("{0}").splitlines()
NAMES = "names: [cat, dog]\n"


def table_of(*images):
    return "\n".join([HEADER, *(row.format(image) for image in images for row in ROWS)])


def coco_of(*images):
    document = json.loads(coco())
    document["images"] = [{"id": number, **image} for number, image in enumerate(images)]
    document["annotations"] = [
        annotation | {"image_id": image["id"]} for image in document["images"] for annotation in document["annotations"]
    ]
    return json.dumps(document)


PAIRS = each_split("abc", {"images/{}.jpg": None, "annotations/{}.xml": voc("")})
IMAGES = each_split("abc", {"images/{}.jpg": None})
IN_FOLDERS = {"train/a.jpg": None, "train/b.jpg": None, "test/c.jpg": None}


def table_with(column, *cells):
    rows = [f"{row.format(image)},{cell}" for image, cell in zip("abc", cells) for row in ROWS]
    return "\n".join([f"{HEADER},{column}", *rows])


STATED_SPLITS = [
    IMAGES | {"t.csv": table_with("usage", "Training", "Training", "Test")},
    IMAGES | {"t.csv": table_with("is_test", False, False, True)},
    PAIRS | {"train_labels.csv": table_of("a.jpg", "b.jpg"), "test_labels.csv": table_of("c.jpg")},
    PAIRS | {"splits/test.txt": "c"},
    IMAGES | {"train.csv": table_of("a", "b", "c"), "lists/test.txt": "c.jpg"},
    PAIRS | {"split.csv": "image,split\na.jpg,train\nb.jpg,training\nc.jpg,test"},
    IMAGES | {"all.csv": table_of("a", "b", "c"), "train.txt": "images/a.jpg\nb.jpg", "test.txt": "c.jpg"},
    IMAGES | each_split("abc", {"labels/{}.txt": YOLO}) | {"train.txt": "a\nb", "test.txt": "c"},
    IMAGES | {"l.json": coco_of(*({"file_name": n, "split": s} for n, s in zip("abc", ["train", "train", "test"])))},
    IN_FOLDERS | {"l.json": coco_of(*({"file_name": name} for name in IN_FOLDERS))},
    each_split(["train/test_strip/a", "train/train/b", "test/train_station/c"], {"{}.jpg": None, "{}.xml": voc("")}),
    each_split(["cars_train/a", "cars_train/b", "cars_test/c"], {"{}.jpg": None, "{}.txt": YOLO}),
    {"images/" + name: None for name in IN_FOLDERS} | each_split("abc", {"labels/{}.txt": YOLO}),
]


@pytest.mark.parametrize("files", STATED_SPLITS)
def test_stated_splits_are_kept_and_a_written_layout_reads_the_same(tmp_path, files):
    root = build(tmp_path / "data", files)
    varifocal.check(root, write_layout=tmp_path / "layout.yaml")
    for path in root, tmp_path / "layout.yaml":
        assert {name: sorted(each) for name, each in names_by_split(path).items()} == {
            "train": ["a", "b"],
            "test": ["c"],
        }
        assert sorted(*names_by_split(path, with_test=False).values()) == ["a", "b"]
    assert contents(root) == contents(tmp_path / "layout.yaml")


@pytest.mark.parametrize("folders", [("bus", "car", "train"), ("beach", "train_station"), ("mask", "test_strip")])
@pytest.mark.parametrize("labels", [{"{}/a.xml": voc()}, {"{}/a.txt": YOLO}, {"{}/labels.json": coco()}])
def test_class_folders_are_no_splits(tmp_path, folders, labels):
    build(tmp_path, each_split(folders, {"{}/a.jpg": None} | labels))
    assert names_by_split(tmp_path) == {"train": ["a"] * len(folders)}


@pytest.mark.parametrize("present", [{}, {"cam2/1.jpg": None}])
@pytest.mark.parametrize("names", [("cam1/0.jpg", "cam2/0.jpg"), ("x/cam1/0.jpg", "x/cam2/0.jpg", "x/cam2/5.jpg")])
def test_a_missing_image_does_not_lend_its_boxes(tmp_path, names, present):
    build(tmp_path, {"cam1/0.jpg": None, "cam1/5.jpg": None, "t.csv": table_of(*names)} | present)
    dataset = load_dataset(tmp_path)
    assert dataset.splits["train"].paths == [str(tmp_path / "cam1/0.jpg")]
    assert [(problem.kind, problem.file) for problem in dataset.problems] == [("missing image", n) for n in names[1:]]


def test_the_list_of_an_unlabelled_folder_takes_no_training_image(tmp_path):
    build(tmp_path, IN_FOLDERS | {"test/a.jpg": None, "train.csv": table_of("a", "b"), "test.csv": "image\na\nc"})
    assert names_by_split(tmp_path) == {"train": ["a", "b"]}


def test_a_folder_column_tells_frames_apart(tmp_path):
    text = "video,frame,class,xmin,ymin,xmax,ymax\nx,1.jpg,cat,10,5,30,25\ny,1.jpg,dog,50,10,90.5,40"
    build(tmp_path, {"x/1.jpg": None, "y/1.jpg": None, "t.csv": text})
    assert contents(tmp_path) == {"train": [BOXES[:1], BOXES[1:]]}


def test_names_that_differ_in_case_or_suffix_keep_their_own_labels(tmp_path):
    build(tmp_path / "v", {"a.jpg": None, "a.png": None, "a.xml": voc("a.png")})
    assert load_dataset(tmp_path / "v").splits["train"].paths == [str(tmp_path / "v/a.png")]
    build(tmp_path / "y", {"A.jpg": None, "a.jpg": None, "A.txt": YOLO[:18], "a.txt": YOLO[18:], "d.yaml": NAMES})
    if len(list((tmp_path / "y").iterdir())) == 5:  # the file system tells case apart
        assert contents(tmp_path / "y") == {"train": [BOXES[:1], BOXES[1:]]}


RELABELLED = coco().replace('"category_id": 1,', '"category_id": 90,')
TRAIN_AND_VAL = {"train/a.jpg": None, "val/b.jpg": None, "instances_train.json": coco()}
KITTI = "Car 0 0 0 1 1 9 9 0 0 0 0 0 0 0"


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.jpg": None, "l.json": coco(), "l_old.json": RELABELLED}, r"l.json and .*l_old.json give different"),
        ({"a.jpg": None, "xml/a.xml": voc(), "old/a.xml": voc().replace("cat", "dog")}, r"give different labels"),
        ({"a.jpg": None, "a.xml": voc(), "l.json": RELABELLED}, r"COCO and Pascal VOC labels differ.*--format"),
        ({"a.jpg": None, "b.jpg": None, "a.xml": voc(), "b.txt": YOLO}, r"labels differ for 1 images"),
        (TRAIN_AND_VAL | {"instances_val.json": ""}, r"instances_val.json is empty"),
        (TRAIN_AND_VAL | {"instances_val.json": '{"info": {"ye'}, r"instances_val.json is named like the labels"),
        (TRAIN_AND_VAL | {"val/b.txt": KITTI}, r"b.txt holds KITTI labels"),
        (
            each_split(["train/a", "val/b"], {"images/{}.jpg": None})
            | {"labels/train/a.txt": YOLO, "labels/valid/b.txt": YOLO},
            r"valid.b.txt is not used, and images.val.b.jpg has no labels",
        ),
    ],
)
def test_nothing_that_could_change_the_labels_is_passed_over(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_dataset(build(tmp_path, files))


def test_a_format_can_be_chosen(tmp_path, run):
    build(tmp_path, {"a.jpg": None, "a.xml": voc(), "l.json": RELABELLED})
    assert contents(tmp_path, format="voc") == {"train": [BOXES]}
    assert json.loads(run("check", tmp_path, "--format", "coco", "--json")[1])["format"] == "coco"
    assert "found no yolo labels, but there are labels in coco, voc" in run("check", tmp_path, "--format", "yolo")[0]


def test_the_format_that_labels_more_images_is_read_if_the_other_agrees(tmp_path):
    build(tmp_path, each_split("ab", {"{}.jpg": None, "{}.txt": YOLO}) | {"a.xml": voc(), "classes.txt": "cat\ndog"})
    assert contents(tmp_path) == {"train": [BOXES, BOXES]}


def test_files_for_different_classes_are_joined(tmp_path):
    cats, dogs = (f"{HEADER}\n{row.format('a.jpg')}" for row in ROWS)
    assert contents(build(tmp_path, {"a.jpg": None, "cats.csv": cats, "dogs.csv": dogs})) == {"train": [BOXES]}


def test_the_account(tmp_path, run):
    text = table().replace("ymax", "ymax,note").replace("25\n", "25,blurred\n")
    build(tmp_path, {"a.jpg": None, "b.jpg": None, "t.csv": text, "v.mp4": "", "README.txt": "hello", "old.zip": "PK"})
    dataset = load_dataset(tmp_path)
    ignored = {(entry.what, entry.name) for entry in dataset.account if not entry.used}
    files = {("label file", "README.txt"), ("label file", "old.zip")}
    assert ignored == files | {("image", "b.jpg"), ("video", "v.mp4"), ("column", "note")}
    assert dataset.totals().startswith("used 1 label file, 1 image, 6 columns; ignored 2 label files, 1 image")
    assert "1 image: no label names it (b.jpg)" in run("check", tmp_path)[1]


def test_an_edited_layout_settles_what_could_not_be_read(tmp_path, run):
    text = "patient,a,b,c,d,finding\nscan,0.2,0.3,0.2,0.4,0\nscan,0.7025,0.5,0.405,0.6,1"
    build(tmp_path / "data", {"x/scan.jpg": None, "y/scan.jpg": None, "t.csv": text})
    path = tmp_path / "data/layout.yaml"
    status, _ = run("check", tmp_path / "data", "--write-layout", path)
    assert "no column is known to name the image" in status and "TO SETTLE" in path.read_text()

    layout = yaml.safe_load(path.read_text())
    layout |= {"columns": {"image": "patient", "class": "finding", "box": list("abcd")}, "box": "cxcywh"}
    layout["parts"][0] |= {"images": "y", "classes": ["cat", "dog"]}
    path.write_text(yaml.safe_dump(layout))
    assert contents(path) == {"train": [BOXES]}
    assert load_dataset(path).splits["train"].paths == [str(tmp_path / "data/y/scan.jpg")]
    assert "has been changed" in run("check", tmp_path / "data", "--write-layout", path)[0]


@pytest.mark.parametrize(
    "files, settings",
    [
        (
            {"p/a.jpg": None, "q/a.txt": "0 10 5 30 25\n1 50 10 90.5 40"},
            "labels: q, images: p, box: xyxy, units: pixels",
        ),
        ({"a.jpg": None, "a.txt": "0 .2 .3 .2 .4 90\n1 .7025 .5 .405 .6 0"}, "images: ., box: cxcywh, angles: degrees"),
    ],
)
def test_a_layout_for_yolo_rows_of_another_kind(tmp_path, files, settings):
    text = f"varifocal_layout: 1\nformat: yolo\nclasses: [cat, dog]\nparts:\n- {{{settings}}}"
    assert contents(build(tmp_path, files | {"layout.yaml": text}) / "layout.yaml") == {"train": [BOXES]}


@pytest.mark.parametrize(
    "part, message",
    [
        ("labels: gone.csv", r"gone.csv was not found"),
        ("labels: t.csv, unit: pixels", r"unknown field `unit`"),
        ("labels: t.csv, box: corners", r"Invalid enum value 'corners'"),
        ("labels: t.csv, columns: {image: photo, box: bbox}", r"no header row has all of .*photo"),
        ("split: val", r"each part needs `labels`"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, part, message):
    build(tmp_path, {"t.csv": table(), "l.yaml": f"varifocal_layout: 1\nformat: csv\nparts:\n- {{{part}}}"})
    with pytest.raises(DataError, match=message):
        load_dataset(tmp_path / "l.yaml")


def test_data_sets_merge_by_class_name(tmp_path):
    swapped = "1" + YOLO[1:18] + "0" + YOLO[19:]
    first = build(tmp_path / "x", each_split(["train", "val"], {"{}/a.jpg": None, "{}/l.json": coco()}))
    second = build(tmp_path / "y", {"a.jpg": None, "a.txt": swapped, "classes.txt": "dog\ncat\nbird"})
    assert load_dataset([first, second]).classes == ["cat", "dog", "bird"]
    assert contents([first, second]) == {"train": [BOXES, BOXES], "val": [BOXES]}
    assert contents([second, second]) == {"train": [BOXES]}
    varifocal.convert([first, second], to="coco", out=tmp_path / "out")
    assert contents(tmp_path / "out") == contents([first, second])

    (second / "classes.txt").unlink()
    with pytest.raises(DataError, match="no names to merge by"):
        load_dataset([second, build(tmp_path / "z", {"a.jpg": None, "a.txt": YOLO})])


def test_links_and_aliases_cost_little_and_repeat_nothing(tmp_path):
    folders = [f"room{number}" for number in range(12)]
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(10))
    build(tmp_path, each_split(folders, {"{}/a.jpg": None, "{}/a.txt": YOLO}))
    build(tmp_path, {"data.yaml": f"{aliases}path: *a10\ntrain: .\n{NAMES}"})
    for folder in folders:
        for other in folders:
            (tmp_path / folder / other).symlink_to(tmp_path / other)
    (tmp_path / "loop").symlink_to("loop")
    assert contents(tmp_path) == {"train": [BOXES] * 12}


def test_splits_may_link_to_one_folder_of_images(tmp_path):
    build(tmp_path, {"all/a.jpg": None, "all/b.jpg": None, "train/a.csv": table(), "val/b.csv": table("b.jpg")})
    for split in "train", "val":
        (tmp_path / split / "images").symlink_to(tmp_path / "all")
    assert load_dataset(tmp_path).splits["val"].paths == [str(tmp_path / "val/images/b.jpg")]
