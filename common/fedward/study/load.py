"""From a preset's name or a YAML file to a validated study."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedward.errors import FedwardError
from fedward.study.schema import HorizontalStudy, Study, VerticalStudy
from fedward.study.settings import parse_yaml, read_yaml

# A file that extends a preset gives these whole; every other group of keys is merged.
_REPLACED = {"features", "modalities", "endpoint"}
# How a model is trained, as opposed to on what.
_METHOD = {
    "model",
    "training",
    "privacy",
    "fusion",
    "labels",
    "federation",
    "augmentation",
    "standardise",
    "recalibrate",
}


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "diseases").glob("*/presets/*.yaml"))}


def disease_of(name: str) -> str:
    """The disease that a preset belongs to. Any other name is returned as it is."""
    return presets()[name].parents[1].name if name in presets() else name


def load_study(study: str | Path, overrides: Iterable[str] = (), *, recipe: str | None = None) -> Study:
    """Read a preset or a file, take the method of the preset `recipe`, and apply overrides: `dotted.key=value`."""
    fields = _read(str(study))
    if recipe:
        if recipe not in presets():
            raise FedwardError(f"recipe: '{recipe}' is not a preset ({', '.join(presets())}).")
        fields = _merge(fields, {key: value for key, value in read_yaml(presets()[recipe]).items() if key in _METHOD})
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not value.strip():
            raise FedwardError(f"--set {override}: write key=value, as in privacy.epsilon=1.")
        *groups, last = key.strip().split(".")
        group = fields
        for name in groups:
            group = group.setdefault(name, {})
            if not isinstance(group, dict):
                raise FedwardError(f"--set {override}: '{name}' has no keys below it.")
        group[last] = parse_yaml(value, f"--set {key}")
    return parse_study(fields, study)


def parse_study(fields: dict[str, Any], source: object) -> Study:
    kind = fields.get("kind", "vertical" if "modalities" in fields else "horizontal")
    return (VerticalStudy if kind == "vertical" else HorizontalStudy).parse(fields, source)


def _read(study: str) -> dict[str, Any]:
    path = presets().get(study, Path(study))
    if not path.is_file():
        raise FedwardError(f"'{study}' is neither a study file nor a preset ({', '.join(presets())}).")
    fields = read_yaml(path)
    base = fields.pop("extends", None)
    if base is None:
        return fields
    if str(base) not in presets():
        raise FedwardError(f"{path}: extends: '{base}' is not a preset ({', '.join(presets())}).")
    return _merge(_read(base), fields)


def _merge(base: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merge(base[key], value)
        if key not in _REPLACED and isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in change.items()
    }
