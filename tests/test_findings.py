from types import SimpleNamespace

import numpy as np
import pytest

from varifocal.evaluation.average_precision import ErrorKind
from varifocal.evaluation.evaluate import Evaluation
from varifocal.inference.metadata import Preprocessing
from varifocal.records import Split
from varifocal.report.findings import list_findings


def evaluation(ap=0.5, *, large=400, small=0, size=320):
    """Of one image of 640 px, whose small objects are 20 px across and are never found."""
    areas = np.repeat([100.0**2, 20.0**2], [large, small])
    zeros = np.zeros(len(areas), int)
    split = Split(["a"], [1], np.array([[640, 640]]), np.array([0, len(areas)]), None, zeros, zeros, areas, {})
    figures = {"AP": ap, "APs": 0.0, "per_class": {"cat": ap}, "split": "val", "images": 1}
    detector = SimpleNamespace(metadata=SimpleNamespace(preprocessing=Preprocessing(size, (0, 0, 0), (1, 1, 1))))
    return Evaluation(split, ["cat"], None, figures, detector)


def findings(scored, curve=(), on_train=None, error=("Loc", 0.2, 50)):
    validations = [{"step": step, "epoch": step, "AP": ap / 100} for step, ap in enumerate(curve, 1)]
    return " ".join(list_findings(scored, [ErrorKind(*error)], on_train, validations))


@pytest.mark.parametrize(
    "curve, objects, said",
    [
        ([10, 20, 30, 35, 40], 400, "a longer run"),
        ([30, 49, 50, 49.5, 50.5], 400, "was level"),
        ([30, 45, 50, 48, 46], 400, "highest at epoch 3"),
        ([30, 45, 47, 49, 50], 40, "was level"),  # on so few objects, three points are chance
        ([10, 20, 30, 35, 40], 12, "only 12 objects"),
    ],
)
def test_longer_training_is_advised_only_while_the_curve_rises(curve, objects, said):
    text = findings(evaluation(large=objects), curve)
    assert said in text and ("longer" in text) == (said == "a longer run")


@pytest.mark.parametrize("small, size, advised", [(4, 320, False), (60, 320, True), (60, 640, False)])
def test_a_larger_size_is_advised_only_for_many_objects_that_the_model_sees_tiny(small, size, advised):
    assert ("--size" in findings(evaluation(small=small, size=size))) == advised


def test_the_gap_to_the_training_images_chooses_between_more_data_and_a_larger_model():
    level = [20, 30, 30, 30, 30]
    assert "more varied" in findings(evaluation(0.3), level, evaluation(0.64))
    assert "larger model" in findings(evaluation(0.3), level, evaluation(0.32))
    assert "larger model" not in findings(evaluation(0.3), [5, 10, 15, 22, 30], evaluation(0.32))
    assert "training images" not in findings(evaluation(0.3), level, evaluation(0.9, large=5))


def test_a_handful_of_errors_gets_no_advice():
    assert "check their labels" in findings(evaluation(), error=("Cls", 0.1, 40))
    assert "check their labels" not in findings(evaluation(), error=("Cls", 0.1, 2))
