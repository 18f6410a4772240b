import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import varifocal
from varifocal.data.copies import candidates
from varifocal.data.copies.thumbnails import read_thumbnails
from varifocal.data.holdout import resume_splits, split_by_groups, split_for_training
from varifocal.data.leaks import find_groups, find_leaks
from varifocal.records import Split

SIDE = 96


def scene(rng):
    """A picture with room around it for the camera to move in, and its object's corner."""
    coarse = Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8))
    pixels = np.array(coarse.resize((SIDE + 12, SIDE + 12), Image.Resampling.BICUBIC))
    x, y = rng.integers(16, 70, 2)
    pixels[y : y + 20, x : x + 20] = rng.integers(0, 256, 3)
    return pixels, np.array([x, y])


def jittered(pixels, corner, rng):
    left, top = rng.integers(0, 13, 2)
    frame = pixels[top : top + SIDE, left : left + SIDE] * rng.uniform(0.85, 1.15) + rng.normal(0, 5, (SIDE, SIDE, 3))
    return frame.clip(0, 255).astype(np.uint8), corner - (left, top)


def save(folder, name, pixels, corner, label=0, split=""):
    path = folder / "images" / split / f"{name}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    x, y = (corner + 10) / SIDE
    write(folder / "labels" / split / f"{name}.txt", f"{label} {x} {y} {20 / SIDE} {20 / SIDE}\n")
    return str(path)


def videos(folder, scenes=10, frames=8, seed=0, label=lambda scene: 0, split=lambda scene, frame: ""):
    """The scene of each path. The names say nothing."""
    rng = np.random.default_rng(seed)
    scene_of = {}
    for number in range(scenes):
        still = scene(rng)
        for frame in range(frames):
            path = save(folder, rng.bytes(6).hex(), *jittered(*still, rng), label(number), split(number, frame))
            scene_of[path] = number
    return scene_of


def groups_of(split):
    return find_groups(split, read_thumbnails(split.paths))


def leaks_of(dataset):
    return find_leaks(dataset, {name: read_thumbnails(split.paths) for name, split in dataset.splits.items()})


@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_the_hold_out_has_whole_scenes_only(tmp_path_factory, seed):
    folder = tmp_path_factory.mktemp("scenes")
    scene_of = videos(folder, seed=seed)
    splits = split_for_training(varifocal.load_dataset(folder))
    train, val = ({scene_of[path] for path in split.paths} for split in (splits.train, splits.val))
    assert (len(train), len(val), len(splits.val)) == (8, 2, 16)
    assert splits.near_copies == set()
    assert resume_splits(varifocal.load_dataset(folder), splits.memory).val.paths == splits.val.paths


def test_a_large_set_is_grouped_through_the_index_with_the_same_result(tmp_path, monkeypatch):
    scene_of = videos(tmp_path, scenes=20, frames=4)
    monkeypatch.setattr(candidates, "ALL_PAIRS", 8)
    monkeypatch.setattr(candidates, "NAME_BLOCK", 4)
    monkeypatch.setattr(candidates, "IMAGES_AT_ONCE", 48)
    split = varifocal.load_dataset(tmp_path).splits["train"]
    pairs = set(zip(groups_of(split).tolist(), map(scene_of.get, split.paths)))
    assert len(pairs) == len(dict(pairs)) == 20


def test_flipped_and_turned_copies_are_one_group(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        pixels, corner = jittered(*scene(rng), rng)
        x, y = corner
        far = SIDE - 20
        save(tmp_path, f"a{number}", pixels, corner)
        save(tmp_path, f"b{number}", pixels[:, ::-1] // 2, np.array([far - x, y]))
        save(tmp_path, f"c{number}", np.rot90(pixels), np.array([y, far - x]))
    assert groups_of(varifocal.load_dataset(tmp_path).splits["train"]).tolist() == [*range(6)] * 3


def test_pictures_from_a_fixed_camera_are_told_apart_by_their_objects(tmp_path):
    rng = np.random.default_rng(0)
    background = scene(rng)[0][:SIDE, :SIDE] // 2
    for place in range(16):
        corner = 4 + 22 * np.array(divmod(place, 4))
        pixels = background.copy()
        pixels[corner[1] : corner[1] + 20, corner[0] : corner[0] + 20] += 40
        save(tmp_path, rng.bytes(6).hex(), pixels, corner)
    assert groups_of(varifocal.load_dataset(tmp_path).splits["train"]).tolist() == list(range(16))


def test_no_class_loses_its_only_scene_to_the_hold_out(tmp_path):
    videos(tmp_path, frames=3, label=lambda scene: min(scene, 7))
    assert set(split_for_training(varifocal.load_dataset(tmp_path)).train.labels) == set(range(8))


def test_of_one_still_video_the_last_frames_are_held_out_and_the_leak_is_said(tmp_path):
    rng = np.random.default_rng(0)
    still = scene(rng)
    paths = [save(tmp_path, f"frame{number}", *jittered(*still, rng)) for number in range(15)]
    dataset = varifocal.load_dataset(tmp_path)
    splits = split_for_training(dataset)
    assert set(splits.val.paths) == splits.near_copies == set(paths[-3:])
    assert "3 of 3 val images have a near-copy in train" in dataset.notes[-1]


def test_images_that_are_there_twice_stay_on_one_side(tmp_path):
    videos(tmp_path, frames=1)
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    splits = split_for_training(varifocal.load_dataset(tmp_path))
    train, val = (
        {path.removesuffix(".jpg").removesuffix(" (1)") for path in each.paths} for each in (splits.train, splits.val)
    )
    assert (len(train), len(val)) == (8, 2)
    assert [problem.kind for problem in leaks_of(varifocal.load_dataset(tmp_path)).problems] == ["repeated image"] * 10


def test_one_file_is_one_picture_whatever_its_labels(tmp_path):
    plain = np.full((SIDE, SIDE, 3), 90, np.uint8)
    for split, corner in ("train", [5, 5]), ("val", [60, 60]):
        save(tmp_path, "a", plain, np.array(corner), split=split)
    assert [problem.kind for problem in leaks_of(varifocal.load_dataset(tmp_path)).problems] == ["image in two splits"]


def test_a_leaking_split_is_counted_and_can_be_split_afresh(tmp_path):
    leaking = {(0, 0): "val", (1, 0): "val", (2, 0): "test"}
    scene_of = videos(tmp_path, frames=3, split=lambda *at: "val" if at[0] == 9 else leaking.get(at, "train"))
    dataset = varifocal.load_dataset(tmp_path)
    assert leaks_of(dataset).counts == {"val": 2, "test": 1}
    assert sorted(scene_of[path] for path in split_for_training(dataset).near_copies) == [0, 1]

    afresh = split_by_groups(dataset, [70, 20, 10])
    assert [len(split) for split in afresh.splits.values()] == [21, 6, 3]
    assert leaks_of(afresh).counts == {"val": 0, "test": 0}
    with pytest.raises(ValueError, match="such as 70,20,10"):
        split_by_groups(dataset, [0, 50, 50])


def test_the_memory_knows_images_after_they_are_renamed_resized_and_saved_again(tmp_path):
    videos(tmp_path / "data", scenes=20, frames=1)
    splits = split_for_training(varifocal.load_dataset(tmp_path / "data"))
    videos(tmp_path / "other", scenes=5, frames=1, seed=1)
    expected = {}
    for number, path in enumerate(splits.val.paths + splits.train.paths):
        Image.open(path).resize((150, 150)).save(tmp_path / f"other/images/x{number}.jpg", quality=70)
        shutil.copy(tmp_path / f"data/labels/{Path(path).stem}.txt", tmp_path / f"other/labels/x{number}.txt")
        expected[f"x{number}.jpg"] = (path in splits.train.paths, path in splits.val.paths)
    other = varifocal.load_dataset(tmp_path / "other").splits["train"]
    found = zip(*splits.memory.recognise(other, read_thumbnails(other.paths)))
    assert list(found) == [expected.get(Path(path).name, (False, False)) for path in other.paths]
    assert len(splits.memory.marks) < 60 * 20


def test_distinct_micrographs_are_not_joined(shared):
    """Seven fields of view in BCCD were photographed twice."""
    whole = Split.concat(list(varifocal.load_dataset(shared / "data/bccd").splits.values()))
    sizes = np.bincount(groups_of(whole))
    assert sizes[sizes > 1].tolist() == [2] * 7
