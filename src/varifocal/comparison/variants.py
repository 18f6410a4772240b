"""The combinations of settings that a comparison tries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from varifocal.models.registry import DEFAULT_MODEL, default_options
from varifocal.training.planning import resolve_architecture
from varifocal.training.settings import LENGTHS, gather, parse_setting

SWITCHES = ("star", "refine")
MAX_VARIANTS = 1000

type Values = dict[str, Any]  # of settings, by name
type Vary = str | Sequence[str] | Mapping[str, Iterable[Any]]


def split_names(names: str | Sequence[str]) -> list[str]:
    if isinstance(names, str):
        names = names.split(",")
    return [name.strip() for name in names if name.strip()]


def read_vary(vary: Vary) -> dict[str, list[Any]]:
    """Each setting's values, from `{"gamma": [0, 2]}` or from `"gamma=0,2"`."""
    if isinstance(vary, str):
        vary = [vary]
    pairs = vary.items() if isinstance(vary, Mapping) else map(_split_option, vary)
    axes: dict[str, list[Any]] = {}
    for name, values in pairs:
        name = name.strip().removeprefix("--").replace("-", "_")
        if name == "seed":
            raise ValueError("use --seeds to vary the seed")
        if isinstance(values, str):
            values = [parse_setting(name, text) for text in split_names(values)]
        axes.setdefault(name, []).extend(values)
        if not axes[name]:
            raise ValueError(f"give the values of {name} to compare, as in --vary {name}=A,B,C")
    return axes


def _split_option(option: str) -> tuple[str, str]:
    name, _, values = option.partition("=")
    return name, values


def list_variants(axes: dict[str, list[Any]], switches: list[str], terms: Values) -> dict[str, Values]:
    """What sets each variant apart, by its name. A senseless one is refused here, before anything has been trained."""
    variants = {}
    for count, values in enumerate(product(*axes.values())):
        if count == MAX_VARIANTS:
            raise ValueError(f"a comparison can have at most {MAX_VARIANTS} combinations")
        varied = gather(None, dict(zip(axes, values)))
        architecture = resolve_architecture(run_settings(terms, varied))
        chosen = {"model": architecture.model}
        if "loss" in architecture.options:
            chosen["loss"] = architecture.options["loss"]
        words = [*chosen.values(), *(_word(name, value) for name, value in varied.items() if name not in chosen)]
        own_switches = [switch for switch in SWITCHES if switch in switches and switch in architecture.options]
        for states in _on_and_off(own_switches):
            name = " ".join([*words, *(f"no-{switch}" for switch, is_on in states.items() if not is_on)])
            variants[name] = varied | chosen | states
    for switch in switches:
        if switch not in SWITCHES or not any(switch in variant for variant in variants.values()):
            raise ValueError(f"no chosen model has the switch {switch!r}; vfnet and vfnet-lite have star and refine")
    return variants


def with_shared_backbone(terms: Values) -> Values:
    """Each model's own default would make it a contest of backbones."""
    if "init" in terms:
        return terms
    return {"backbone": default_options(DEFAULT_MODEL)["backbone"]} | terms


def run_settings(terms: Values, variant: Values) -> Values:
    """The settings that all runs share, and over them those of one variant."""
    shared = dict(terms)
    if variant.keys() & LENGTHS:
        shared = {name: value for name, value in shared.items() if name not in LENGTHS}
    settings = shared | variant
    if "model_options" in shared and "model_options" in variant:
        settings["model_options"] = shared["model_options"] | variant["model_options"]
    has_backbone = "backbone" in default_options(settings.get("model", DEFAULT_MODEL))
    if "init" in variant or not has_backbone:
        settings.pop("backbone", None)
    return settings


def _on_and_off(switches: list[str]) -> Iterator[dict[str, bool]]:
    for states in product((True, False), repeat=len(switches)):
        yield dict(zip(switches, states))


def _word(name: str, value: Any) -> str:
    """The same for 2 and 2.0, so that a run is found again however its value was given."""
    if isinstance(value, dict):
        return " ".join(_word(*option) for option in value.items())
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    if isinstance(value, float) and value.is_integer():
        return f"{name}={value:.0f}"
    return f"{name}={value}"
