"""Older files, brought up to today's format as they are read. Each step changes the header's JSON in place."""

from typing import Any

# What each model of version 1 is called today, where that differs.
RENAMED_SINCE_VERSION_1: dict[str, str] = {"vfnet-lite": "vfnet-lite-v1"}
IOU_AWARE_LOSSES = "quality-focal", "varifocal", "matchability"


def is_named(model: str, name: str) -> bool:
    """Whether `name` fits the model in a saved file, today or when the file was written."""
    return model in (name, RENAMED_SINCE_VERSION_1.get(name))


def upgrade(contents: dict[str, Any]) -> None:
    match contents["kind"]:
        case "model":
            owner = contents
        case "checkpoint":
            owner = contents["plan"]
        case _:  # an exported graph has no architecture to build
            return
    if contents["format_version"] == 1:
        owner["architecture"] = _architecture_from_version_1(owner["architecture"])
    _add_newer_options(owner["architecture"])


def _add_newer_options(architecture: dict[str, Any]) -> None:
    """A file names all of its model's options. Those that it lacks came later, and get the value that it implied."""
    options = architecture["options"]
    match architecture["model"]:
        case "atss":
            options.setdefault("centerness", options.get("loss") not in IOU_AWARE_LOSSES)
        case "vfnet-lite":
            options.setdefault("gate_weight", 0.0)


def _architecture_from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Version 2 gathers an architecture's options in one dictionary."""
    model = old["model"]
    names = "backbone", "width", "depth", "loss", "alpha", "gamma", "cover"
    options = {name: old[name] for name in names if old.get(name) is not None} | old.get("switches", {})
    if model in ("yolov3", "centernet"):  # they never read it
        options.pop("cover", None)
    if options.pop("torchvision", False):
        model = f"torchvision-{model}"
    return {"model": RENAMED_SINCE_VERSION_1.get(model, model), "num_classes": old["num_classes"], "options": options}
