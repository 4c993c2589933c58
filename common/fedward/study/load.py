"""From a preset's name or a YAML file to a validated study."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedward.errors import FedwardError
from fedward.study.merge import Fields, Keys, group_at, inherited, merge
from fedward.study.schema import HorizontalStudy, ModalityStudy, Study, VerticalStudy
from fedward.study.settings import parse_yaml, read_yaml

# The groups that a file may mean as a whole list.
_LISTS = ("features", "modalities")
# How a model is trained, as opposed to on what: the groups of keys, and the single ones.
_METHOD_GROUPS = {"model", "training", "privacy", "fusion", "labels", "federation", "augmentation"}
_METHOD = _METHOD_GROUPS | {"standardise", "recalibrate"}


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "diseases").glob("*/presets/*.yaml"))}


def template(kind: str) -> str:
    """A commented study file to start from."""
    found = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.yaml"))}
    if kind not in found:
        raise FedwardError(f"'{kind}' is not a kind of study. Choose from {', '.join(found)}.")
    return found[kind].read_text()


def disease_of(name: str) -> str:
    """The disease that a preset belongs to. Any other name is returned as it is."""
    return presets()[name].parents[1].name if name in presets() else name


def load_study(study: str | Path, overrides: Iterable[str] = (), *, recipe: str | None = None) -> Study:
    """Read a preset or a file, take the method of the preset `recipe`, and apply overrides: `dotted.key=value`."""
    fields = _read(str(study))
    if recipe:
        if recipe not in presets():
            raise FedwardError(f"recipe: '{recipe}' is not a preset ({', '.join(presets())}).")
        method = {key: value for key, value in read_yaml(presets()[recipe]).items() if key in _METHOD}
        fields = merge(fields, method, recipe)
    for override in overrides:
        fields = _override(fields, override)
    return parse_study(fields, study)


def parse_study(fields: dict[str, Any], source: object) -> Study:
    kind = fields.get("kind", "vertical" if "modalities" in fields else "horizontal")
    if kind == "vertical":
        return VerticalStudy.parse(fields, source)
    return (ModalityStudy if fields.get("modalities") else HorizontalStudy).parse(fields, source)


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
    replaced, merged = (_groups(fields, key, path) for key in ("replace", "merge"))
    preset = _read(base)
    extended = merge(preset, fields, path, replaced)
    for group in _LISTS:
        if not any(name.split(".")[0] == group for name in [*replaced, *merged]):
            advice = f"Add `replace: [{group}]` to have only what the file lists, or `merge: [{group}]` to keep them."
            _say_what_is_kept(preset, fields, (group,), path, advice, replaced)
    return extended


def _groups(fields: Fields, key: str, source: Path) -> list[str]:
    """Take `replace` or `merge` out of a file's keys."""
    names = fields.pop(key, [])
    if not isinstance(names, list):
        raise FedwardError(f"{source}: {key}: write a list, such as [features].")
    for name in names:
        if group_at(fields, tuple(str(name).split("."))) is None:
            raise FedwardError(f"{source}: {key}: '{name}' is not a group of keys in this file.")
    return list(map(str, names))


def _override(fields: Fields, override: str) -> Fields:
    key, equals, value = override.partition("=")
    if not equals or not value.strip():
        raise FedwardError(f"--set {override}: write key=value, as in privacy.epsilon=1.")
    path = tuple(key.strip().split("."))
    for depth, name in enumerate(path[:-1]):
        if not isinstance((group_at(fields, path[:depth]) or {}).get(name, {}), dict):
            raise FedwardError(f"--set {override}: '{name}' has no keys below it.")
    change = parse_yaml(value, source := f"--set {key}")
    for name in reversed(path):
        change = {name: change}
    advice = f"To have only what it lists, put `--set {key}=null` before it; to keep them, set one key at a time."
    _say_what_is_kept(fields, change, path, source, advice)
    return merge(fields, change, source)


def _say_what_is_kept(
    base: Fields, change: Fields, path: Keys, source: object, advice: str, whole: Sequence[str] = ()
) -> None:
    """A group that is valid by itself may be meant to replace the preset's, so say what else it inherits.

    It is refused if it reads as a whole list: it restates several entries, or comes with an outcome of its own.
    """
    given, before = group_at(change, path), group_at(base, path)
    if given is None or before is None:
        return
    try:
        alone = parse_study(merge(base, change, source, [*whole, ".".join(path)]), source)
        merged = merge(base, change, source, whole)
    except FedwardError:
        return
    with suppress(FedwardError):
        if parse_study(merged, source) == alone:
            return
    if not (kept := list(inherited(group_at(merged, path) or {}, given, path))):
        return
    listed = path[-1] in _LISTS and len(given.keys() & before.keys()) > 1
    if listed or (path == ("features",) and isinstance(change.get("endpoint"), dict)):
        raise FedwardError(f"{source} may be a whole list of {path[-1]}, but leaves out {', '.join(kept)}. {advice}")
    print(f"Note: {source} also keeps {', '.join(kept)}. {advice}", file=sys.stderr)
