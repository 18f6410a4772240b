"""Starting from a trained detector's weights."""

import unicodedata
from collections import defaultdict

import torch

from varifocal.data.names import listed
from varifocal.inference.detector import Detector
from varifocal.inference.torch_runner import torch_runner_of
from varifocal.models.contract import DetectionModel


@torch.no_grad()
def carry_over(start: Detector, network: DetectionModel, classes: list[str]) -> str:
    """Copy every weight, and of the class layers the rows whose class has the same name. Says what was kept."""
    source = torch_runner_of(start).network
    if not network.class_layers() and classes != start.classes:
        raise ValueError("this model has no `class_layers`, so it can be fine-tuned only on its own classes, in order")

    by_row = {id(parameter) for layer, _ in network.class_layers() for parameter in layer.parameters()}
    trained = source.state_dict()
    fresh = []
    for name, tensor in network.state_dict(keep_vars=True).items():
        if id(tensor) in by_row:
            continue
        if name in trained and trained[name].shape == tensor.shape:
            tensor.copy_(trained[name])
        else:
            fresh.append(name)

    old_labels = match_classes(classes, start.classes)
    for (layer, other_rows), (old_layer, _) in zip(network.class_layers(), source.class_layers()):
        new_rows = [*range(other_rows), *(other_rows + label for label in old_labels)]
        old_rows = [*range(other_rows), *(other_rows + label for label in old_labels.values())]
        for new, old in zip(layer.parameters(), old_layer.parameters()):
            new_by_anchor = new.unflatten(0, (-1, other_rows + len(classes)))
            old_by_anchor = old.unflatten(0, (-1, other_rows + len(start.classes)))
            new_by_anchor[:, new_rows] = old_by_anchor[:, old_rows]
    return _summary(classes, start.classes, old_labels, fresh)


def match_classes(classes: list[str], old_classes: list[str]) -> dict[int, int]:
    """From new labels to old ones. Case, spaces and hyphens count only where they tell two old classes apart."""
    exact = {name: label for label, name in enumerate(old_classes)}
    loose = defaultdict(list)
    for label, name in enumerate(old_classes):
        loose[_plain(name)].append(label)

    old_labels = {}
    for label, name in enumerate(classes):
        similar = loose[_plain(name)]
        if name in exact:
            old_labels[label] = exact[name]
        elif len(similar) == 1:
            old_labels[label] = similar[0]
    return old_labels


def _plain(name: str) -> str:
    spaced = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ")
    return " ".join(spaced.split())


def _summary(classes: list[str], old_classes: list[str], old_labels: dict[int, int], fresh: list[str]) -> str:
    kept = []
    for label, old_label in old_labels.items():
        name = classes[label]
        old_name = old_classes[old_label]
        kept.append(name if name == old_name else f"{name} (from {old_name})")
    used = set(old_labels.values())
    parts = {
        "classes kept": kept,
        "new classes": [name for label, name in enumerate(classes) if label not in old_labels],
        "classes dropped": [name for label, name in enumerate(old_classes) if label not in used],
        "new weights": fresh,
    }
    return "; ".join(f"{title}: {listed(names, 8)}" for title, names in parts.items() if names)
