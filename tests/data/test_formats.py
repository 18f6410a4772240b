"""What labelling tools really write: other shapes, other spellings, and things that can be read in two ways."""

import json
import math
import re

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import BOXES, YOLO, build, coco, contents, table, voc

from varifocal import DataError, load_dataset
from varifocal.data import shapes
from varifocal.records import CROWD, DIFFICULT

CAT = BOXES[:1]
NAMES = {"classes.txt": "cat\ndog"}


def one_coco(**fields):
    return {"l.json": coco(annotations=[{"image_id": 7, "category_id": 1} | fields])}


def one_voc(shape):
    return {"a.xml": f"<annotation><object><name>cat</name>{shape}</object></annotation>"}


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def labelme(*drawn):
    drawn = [{"label": "cat", "shape_type": form, "points": points, "group_id": 1} for form, points in drawn]
    return {"a.json": json.dumps({"shapes": drawn, "imagePath": "..\\old\\b.jpg"})}


def cvat(shape):
    return {"l.xml": f'<annotations><image name="a.jpg" width="100" height="50">{shape}</image></annotations>'}


def studio(*values, address="/data/upload/3/0a1b2c3d-a.jpg", others=()):
    results = [{"id": "x", "original_width": 100, "original_height": 50, "value": value} for value in values]
    task = {"data": {"image": address}, "annotations": [{"result": results}, *others]}
    return {"l.json": json.dumps([task])}


def jsonl(objects):
    return {"metadata.jsonl": json.dumps({"file_name": "a.jpg", "objects": objects})}


UPRIGHT = tags(bndbox=tags(xmin=10, ymin=5, xmax=30, ymax=25))
IN_PERCENT = {"x": 10, "y": 10, "width": 20, "height": 40}
LABEL = {"rectanglelabels": ["cat"]}
ONE_CAT = [
    one_coco(bbox=[10, 5, 30, 25], bbox_mode=0),
    one_coco(bbox=[20, 15, 20, 20, 90], bbox_mode="BoxMode.XYWHA_ABS"),
    one_coco(bbox=[0.1, 0.1, 0.2, 0.4], area=0.08),
    one_coco(bbox=[30, 25, -20, -20], area=math.nan, track=3),
    one_coco(bbox=[], segmentation=[[10, 5, 20, 9, 12, 12], [30, 25, 25, 20, 22, 22]]),
    one_voc(tags(bndbox=tags(xmin=30, ymin=5, xmax=10, ymax=25))),
    one_voc(tags(robndbox=tags(cx=20, cy=15, w=20, h=20, angle=math.pi / 2))),
    one_voc(tags(polygon=tags(x1=10, y1=15, x2=20, y2=5, x3=30, y3=25))),
    {"a.xml": f"<annotation><objects><object><name>\xa0cat\u200b</name>{UPRIGHT}</object></objects></annotation>"},
    {"a.xml": '<?xml version="1.0" encoding="utf-16"?>' + one_voc(UPRIGHT)["a.xml"].replace(">", ' xmlns="x">', 1)},
    {"class_names.txt": "0: cat\n1: dog", "a.txt": "0 .2 .3 .2 .4"},
    NAMES | {"a.txt": "0 .2 .3 .2 .4 .93"},
    NAMES | {"a.txt": "0 .2 .3 .2 .4 .93 17"},
    NAMES | {"a.txt": "0 .2 .3 .2 .4 .15 .2 2 0 0 0"},
    NAMES | {"a.txt": "0 .2 .1 .3 .3 .2 .5 .1 .3"},
    NAMES | {"labels/a.jpg.txt": "0 .2 .3 .2 .4"},
    NAMES | {"anywhere/A.txt": "0 .2 .3 .2 .4"},
    {"classes.txt": "dog\n\ncat\nbird", "a.txt": "2 .2 .3 .2 .4"},
    {"data.yaml": "names: [cat]\nkpt_shape: [2, 2]", "a.txt": "0 .2 .3 .2 .4 .15 .2 .25 .4"},
    {"t.csv": "a.jpg,10,5,30,25,cat"},
    {"gt.txt": "image;class;xmin;ymin;xmax;ymax;angle\na.jpg;cat;10;5;30;25;front"},
    {"t.csv": 'image,Defect Class,bbox (ymin xmin ymax xmax),labeler\na.jpg,cat,"(5, 10, 25, 30)",jo'},
    {"t.csv": "Photo,Label,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2\na.jpg,cat,10,5,30,25"},
    {"t.csv": "image,label,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,20,5,30,15,20,25,10,15"},
    {"t.csv": "image,label,x (%),y (%),width (%),height (%)\na.jpg,cat,10,10,20,40"},
    {"t.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,.1,.3,.1,.5", "class-descriptions.csv": "/m/01,cat"},
    labelme(("rectangle", [[30, 25], [10, 5]]), ("point", [[1, 1]])),
    labelme(("circle", [[20, 15], [26, 23]])),
    labelme(("polygon", [[10, 5], [12, 9], [15, 6]]), ("polygon", [[30, 25], [22, 20], [25, 19]])),
    cvat('<box label="cat" xtl="10" ytl="5" xbr="30" ybr="25"/><polyline label="lane" points="1,1;9,9"/>'),
    cvat('<polygon label="cat" points="10,15;20,5;30,25"/>'),
    cvat('<ellipse label="cat" cx="20" cy="15" rx="10" ry="10" rotation="30"/>'),
    cvat('<mask label="cat" rle="0, 400" left="10" top="5" width="20" height="20"/>'),
    studio(IN_PERCENT | LABEL, others=[{"result": [], "was_cancelled": True}]),
    studio(IN_PERCENT, {"labels": ["cat"]}, address="s3://bucket/some%20folder/a.jpg?signature=1"),
    studio({"points": [[10, 30], [20, 10], [30, 50]], "polygonlabels": ["cat"]}),
    studio(IN_PERCENT | LABEL | {"x": 30, "rotation": 90}),  # it turns about its top left corner
    {"l.json": json.dumps([{"image": "/data/local-files/?d=a.jpg", "label": [IN_PERCENT | LABEL]}])},
    jsonl({"bbox": [[10, 5, 20, 20]], "category": ["cat"], "area": [400]}),
    jsonl([{"bbox": [10, 5, 20, 20], "label": "cat"}]),
]


@pytest.mark.parametrize("files", ONE_CAT)
def test_spellings_of_one_box(tmp_path, files):
    assert contents(build(tmp_path, files | {"a.jpg": None})) == {"train": [CAT]}


ROTATION = tags(attributes=tags(attribute=tags(name="rotation", value=90)))


@pytest.mark.parametrize(
    "files",
    [
        one_coco(bbox=[30, 20, 40, 10], attributes={"rotation": 90.0}),
        one_voc(tags(bndbox=tags(xmin=30, ymin=20, xmax=70, ymax=30)) + ROTATION),
        cvat('<box label="cat" xtl="30" ytl="20" xbr="70" ybr="30" rotation="270"/>'),
        {"t.csv": "image,label,cx,cy,w,h,angle (deg)\na.jpg,cat,0.5,0.5,0.4,0.2,-90"},
    ],
)
def test_a_rotated_box_is_enclosed_and_counted(tmp_path, files):
    assert contents(build(tmp_path, files | {"a.jpg": None})) == {"train": [[("cat", [45, 5, 55, 45])]]}
    assert [(e.number, e.reason) for e in load_dataset(tmp_path).account if e.what == "shape"] == [(1, shapes.ROTATED)]


@given(st.tuples(*[st.floats(1, 500)] * 4), st.floats(-360, 360))
def test_enclosing_boxes_agree_with_opencv(values, degrees):
    corners = cv2.boxPoints((values[:2], values[2:], degrees))
    box = shapes.around_rotated(shapes.around_centre(*values), math.radians(degrees))
    np.testing.assert_allclose(box, [*corners.min(0), *corners.max(0)], atol=0.01)


def test_the_tracks_of_a_video(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="10" ytl="5" xbr="30" ybr="25"/>'
    text = f'<annotations><track label="cat">{box.format(0, 0)}{box.format(1, 1)}</track></annotations>'
    build(tmp_path, {"annotations.xml": text, "images/frame_000000.PNG": None, "images/frame_000001.PNG": None})
    assert contents(tmp_path) == {"train": [CAT, []]}


@pytest.mark.parametrize(
    "files, kind",
    [
        (one_coco(bbox=[1, 1, 9, 9], ignore=1), CROWD),
        (one_coco(bbox=[1, 1, 9, 9], attributes={"difficult": True}), DIFFICULT),
        ({"t.csv": "image,label,xmin,ymin,xmax,ymax,IsGroupOf\na.jpg,cat,1,1,9,9,1"}, CROWD),
    ],
)
def test_marks_on_a_box(tmp_path, files, kind):
    dataset = load_dataset(build(tmp_path, files | {"a.jpg": None}))
    assert dataset.splits["train"].kinds.tolist() == [kind]
    assert ("nothing to learn" in str(dataset.problems)) == (kind == CROWD)


CVAT_BOX = '<box label="pet" xtl="{}" ytl="{}" xbr="{}" ybr="{}"><attribute name="Species">{}</attribute></box>'
IN_ATTRIBUTES = {
    "cvat": cvat("".join(CVAT_BOX.format(*box, name) for name, box in BOXES)),
    "voc": {"l.xml": re.sub("<name>(.*?)</name>", r"<name>pet</name><Species>\1</Species>", voc())},
}


@pytest.mark.parametrize("format, files", IN_ATTRIBUTES.items())
def test_an_attribute_that_may_be_the_class_stops_us_and_can_be_chosen(tmp_path, format, files):
    layout = f"varifocal_layout: 1\nformat: {format}\ncolumns: {{class: Species}}\nparts: [{{labels: l.xml}}]"
    build(tmp_path, files | {"a.jpg": None, "layout.yaml": layout})
    with pytest.raises(DataError, match="the attribute Species tells objects of one class apart"):
        load_dataset(tmp_path)
    assert contents(tmp_path / "layout.yaml") == {"train": [BOXES]}


def test_a_number_with_a_point_is_the_same_class(tmp_path):
    build(tmp_path, {"a.jpg": None, "t.csv": table().replace("cat", "1").replace("dog", "1.0")})
    assert load_dataset(tmp_path).classes == ["1"]


def test_a_declared_encoding_is_followed(tmp_path):
    text = '<?xml version="1.0" encoding="Shift_JIS"?>' + voc().replace("cat", "猫")
    build(tmp_path, {"a.jpg": None, "a.xml": text.encode("shift_jis")})
    assert load_dataset(tmp_path).classes == ["dog", "猫"]


def test_roboflows_project_is_no_class(tmp_path):
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}]
    categories += [{"id": i, "name": name, "supercategory": "pets"} for i, name in ((1, "cat"), (90, "dog"), (91, "x"))]
    dataset = load_dataset(build(tmp_path, {"a.jpg": None, "l.json": coco(categories=categories)}))
    assert dataset.classes == ["cat", "dog", "x"] and dataset.category_ids() == [1, 90, 91]


def test_one_fraction_above_one_leaves_the_rest_fractions(tmp_path):
    text = "image,class,xmin,ymin,xmax,ymax\na.jpg,cat,.1,.1,.3,.5\na.jpg,dog,.5,.2,1.02,.8"
    assert contents(build(tmp_path, {"a.jpg": None, "t.csv": text})) == {"train": [[*CAT, ("dog", [50, 10, 100, 40])]]}


CORNERS_IN_COCO = [{"image_id": 7, "category_id": 1, "bbox": box} for _, box in BOXES]
SIZES_AS_CORNERS = "".join(f"\na.jpg,cat,{50 + step},30,10,10" for step in range(6))


@pytest.mark.parametrize(
    "files, message",
    [
        ({"t.csv": table().replace("class", "defect")}, r"no column is known to hold the class, and defect"),
        ({"t.csv": "image,type,kind,x,y,w,h\na,box,cat,1,1,5,5\na,box,dog,2,2,5,5"}, r"in type or in kind"),
        (
            {"t.csv": table().replace("filename", "patient").replace(".jpg", "")},
            r"no column is known to name the image",
        ),
        ({"t.csv": "image,cat,dog\na.jpg,1,0"}, r"no box columns were found in t.csv"),
        ({"t.csv": 'image,class,bbox\na,cat,"[10,5,30,25]"\na,cat,"[5,5,30,25]"'}, r"two corners, or a corner and a"),
        ({"t.csv": "image,class,x,y,w,h\na,cat,.9,.5,.2,.2\na,cat,.3,.3,.1,.1"}, r"only if x and y are the centre"),
        ({"t.csv": table().split("\n")[0] + SIZES_AS_CORNERS}, r"the last two numbers may be sizes"),
        ({"t.csv": table() + "a.jpg,cat,.1,.1,.3,.5"}, r"1 of 3 boxes look like fractions"),
        ({"t.csv": "image,class,cx,cy,w,h,angle\na,cat,20,20,9,5,1.2"}, r"angle turns the boxes, but its unit"),
        ({"l.json": coco(annotations=CORNERS_IN_COCO)}, r"l.json: the boxes may hold two corners"),
        (one_coco(bbox=[10, 5, 30, 25], area=400), r"by their areas, the boxes hold two corners"),
        ({"t.csv": "a.jpg,10,5,20,20,cat\na.jpg,50,10,40,30,dog"}, r"the last two numbers may be sizes"),
        ({"a.txt": "0 .1 .1 .5 .7\n0 .2 .1 .9 .5\n0 .1 .2 .9 .9"}, r"would fit if they began with a corner"),
        (NAMES | {"a.txt": YOLO, "data.yaml": "names: [dog, cat]"}, r"list the classes in different orders"),
        (one_coco(bbox=[20, 15, 20, 20, 1.1]), r"a bbox has five numbers"),
        ({"a.txt": "0 .3 .5 .4 .5 .2 .35 .35 .6"}, r"a.txt, line 1: the rows look like a box with keypoints"),
        ({"a.txt": "0 .3 .5 .4 .5 35"}, r"a.txt, line 1: .* not 6 values"),
        ({"a.txt": YOLO, "classes.txt": "cat\n\ndog"}, r"no class 1.*line 2 of .*classes.txt is blank"),
        ({"a.xml": voc().replace("cat", "数据").encode("gbk")}, r"a.xml: it is not UTF-8 and declares no encoding"),
        (studio(IN_PERCENT | LABEL, others=[{"result": []}]), r"several annotations that differ"),
        (studio(IN_PERCENT | {"rectanglelabels": ["cat", "dog"]}), r"should have one label, not 2"),
        (jsonl({"bbox": [[1, 1, 5, 5]], "kind": ["cat"]}), r"line 1: no field is known to hold the class"),
        (jsonl({"bbox": [[1, 1, 5, 5]], "category": []}), r"line 1: there are 1 boxes, but 0 in category"),
    ],
)
def test_a_doubt_is_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_dataset(build(tmp_path, files | {"a.jpg": None}))


@pytest.mark.parametrize(
    "name, text, title",
    [
        ("label_2/a.txt", "Car 0.00 0 -1.5 10 5 30 25 1.5 1.6 3.9 1.0 1.7 20.0 -1.1", "KITTI"),
        ("gt/gt.txt", "1,2,10,5,20,20,1,-1,-1,-1", "MOT"),
        ("labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n1 1 9 1 9 9 1 9 ship 0", "DOTA"),
        ("annotations/a.txt", "10,5,20,20,1,4,0,1", "VisDrone"),
        ("_annotations.txt", "a.jpg 10,5,30,25,0 50,10,90,40,1", "Keras YOLO"),
        ("via.json", '{"a.jpg1": {"filename": "a.jpg", "regions": [{"shape_attributes": {}}]}}', "VIA"),
        ("l.json", '[{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {}}]}]', "CreateML"),
        ("l.json", '[{"name": "a.jpg", "labels": [{"box2d": {"x1": 1}}]}]', "a form that is not known"),
        ("set.zip", "PK", "a zip archive; unpack it"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, text, title):
    build(tmp_path, {name: text, "a.jpg": None})
    for path in tmp_path, tmp_path / name:
        with pytest.raises(DataError, match=title):
            load_dataset(path)
