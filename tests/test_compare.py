import json
import math
import shlex

import pytest
from helpers import TINY, write

import varifocal
from varifocal.comparison.summary import p_value, table
from varifocal.training.state import TrainState


def test_p_values_match_students_distribution():
    # Two seeds each, with equal spread, give two degrees of freedom, where p = 1 - t / sqrt(2 + t^2).
    for gap in 0.5, 2, 9:
        t = gap / math.sqrt(2)
        assert p_value([0, 2], [gap, gap + 2]) == pytest.approx(1 - t / math.sqrt(2 + t * t), abs=1e-3)
    assert p_value([0, 1, 2], [x + 2.776 * math.sqrt(2 / 3) for x in (0, 1, 2)]) == pytest.approx(0.05, abs=1e-3)
    assert (p_value([1, 1], [1, 1]), p_value([1, 1], [2, 2])) == (1, 0)


def test_the_table_says_what_is_within_the_noise():
    scores = {"far": [0.30, 0.31, 0.32], "top": [0.50, 0.51, 0.52], "near": [0.48, 0.50, 0.52]}
    others = {"split": "val", "AP50": 1, "AP75": 1, "AP_lost_to_ranking": 0.25, "score_iou_correlation": None}
    top, near, far = table([{"name": k, "AP": v} | others for k in scores for v in scores[k]]).splitlines()[2:]
    assert "51.0 ± 1.0" in top and "25.0 ± 0.0" in top
    assert "-1.0, within the noise" in near and "-20.0, worse" in far


def test_combinations_get_equal_steps_and_an_interrupted_comparison_resumes(shapes, tmp_path, monkeypatch):
    options = TINY | {"models": "vfnet-lite,atss", "switches": "refine", "seeds": 2, "steps": 3}
    step = TrainState.step
    calls = []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == 7:
            raise ConnectionError
        return step(*arguments)

    monkeypatch.setattr(TrainState, "step", failing_once)
    with pytest.raises(ConnectionError):
        varifocal.compare(shapes, out=tmp_path, **options)
    results = varifocal.compare(shapes, out=tmp_path, **options)
    assert len(calls) == 6 * 3 + 1 and results == json.loads((tmp_path / "results.json").read_text())
    variants = [("vfnet-lite", "varifocal", True), ("vfnet-lite", "varifocal", False), ("atss", "focal", None)]
    assert [(r["model"], r["loss"], r.get("refine"), r["seed"], r["step"]) for r in results] == [
        (*variant, seed, 3) for seed in (0, 1) for variant in variants
    ]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="steps from 3 to None"):
        varifocal.compare(shapes, out=tmp_path, **options | {"steps": None, "models": "vfnet"})


def test_any_setting_can_be_varied_and_earlier_runs_stay_in_the_results(shapes, tmp_path, run):
    options = shlex.split("--seeds 1 --steps 1 --backbone test_resnet --no-pretrained --size 96 --width 16")
    status, text = run("compare", shapes, "--out", tmp_path, "--vary", "gamma=0,2", *options)
    assert status == 0 and "AP lost to ranking" in text
    results = varifocal.compare(shapes, out=tmp_path, vary={"gamma": [2, 0.5]}, split="test", seeds=1, steps=1, **TINY)
    assert [(each["gamma"], each["split"]) for each in results] == [(0, "test"), (2, "test"), (0.5, "test")]
    assert (tmp_path / "results.md").read_text("utf-8").count("gamma=") == 3
    trained_with = [varifocal.load(folder).network.architecture.options["gamma"] for folder in tmp_path.glob("runs/*")]
    assert sorted(trained_with) == [0, 0.5, 2]


@pytest.mark.parametrize(
    "vary, message",
    [
        ("gama=1,2", "no setting 'gama'"),
        ("gamma", "gamma=A,B,C"),
        ("gamma=1,two", "gamma"),
        ("lr=0.1,-1", "lr must be above 0"),
        ("seed=1,2", "use --seeds"),
        ("size=64,128", "both set and varied"),
    ],
)
def test_a_mistaken_vary_is_refused(shapes, tmp_path, vary, message):
    with pytest.raises(ValueError, match=message):
        varifocal.compare(shapes, out=tmp_path, vary=vary, **TINY)
    assert not any(tmp_path.iterdir())


def test_mistakes_are_refused_before_any_training(shapes, tmp_path):
    with pytest.raises(ValueError, match="yolov3 cannot use the loss 'varifocal'"):
        varifocal.compare(shapes, out=tmp_path, models=["atss", "yolov3"], losses=["varifocal"])
    with pytest.raises(ValueError, match="no chosen model has the switch 'star'"):
        varifocal.compare(shapes, out=tmp_path, models="atss", switches="star")
    write(tmp_path / "results.json", "mine")
    with pytest.raises(FileExistsError):
        varifocal.compare(shapes, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]
