"""The settings of a training run, as options of a command."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any

from typer import Option

from varifocal.training.settings import Settings, parse_setting

Config = Annotated[str | None, Option(help="A TOML file of settings, or a recipe: large, vfnet-r50-1x.")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one option for each setting, in place of its `**options`. One that is not typed is None."""
    own = inspect.signature(command).parameters
    parameters = [each for each in own.values() if each.kind is not each.VAR_KEYWORD]
    parameters += [_parameter(setting) for setting in fields(Settings) if setting.name not in own]

    @functools.wraps(command)
    def parsed(**arguments: Any) -> None:
        if arguments["model_options"] is not None:
            arguments["model_options"] = parse_setting("model_options", arguments["model_options"])
        command(**arguments)

    parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {each.name: each.annotation for each in parameters}
    return parsed


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    kind: Any = setting.type
    if setting.name == "model_options":
        kind = str
    option = Option(help=_help(setting), metavar=setting.metadata.get("metavar"))
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _help(setting: Field[Any]) -> str:
    text = setting.metadata["help"]
    if setting.default is None:
        return text
    if isinstance(setting.default, bool):
        return f"{text} [default: {'on' if setting.default else 'off'}]"
    return f"{text} [default: {setting.default}]"
