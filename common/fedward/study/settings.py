"""What every settings file shares: strict keys, bounded YAML and errors that name the key."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Self, cast

import yaml
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from fedward.errors import FedwardError

MAX_YAML_BYTES = 256 * 1024
MAX_YAML_DEPTH = 20

# Safe as a file name on every system.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]


class Settings(BaseModel):
    """A frozen group of settings that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0.5)
                hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Known keys: {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key '{key}'. {hint}")
        return given

    @classmethod
    def parse(cls, given: Any, source: object) -> Self:
        """Validate `given`. `source` names it in errors."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            lines = [
                ": ".join(filter(None, [".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, ")]))
                for found in error.errors()
            ]
            raise FedwardError("\n".join(f"{source}: {line}" for line in lines)) from None


class _AsTyped:
    """A number whose text is as it was typed, since it may be a code: 077, 1.10."""

    typed: str

    def __str__(self) -> str:
        return self.typed


class _Whole(_AsTyped, int):
    pass


class _Fraction(_AsTyped, float):
    pass


class _Loader(yaml.SafeLoader):
    """Keys and dates are text, and no number is octal. A repeated key and an epsilon left blank are refused."""

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number: float
        if node.tag.endswith("float"):
            number = self.construct_yaml_float(node)
        else:
            number = int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)
        if str(number) == node.value:
            return number
        kept = _Whole(number) if isinstance(number, int) else _Fraction(number)
        kept.typed = node.value
        return kept

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if (key.value, value.value) == ("epsilon", ""):  # YAML reads it as null, which switches privacy off
                problem = "epsilon is blank. Give a number, or write `null` for no privacy"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if isinstance(key, yaml.ScalarNode):
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)


def parse_yaml(content: bytes | str, source: object) -> Any:
    try:
        depth = 0
        for event in yaml.parse(content, _Loader):
            if isinstance(event, yaml.CollectionStartEvent | yaml.CollectionEndEvent):
                depth += 1 if isinstance(event, yaml.CollectionStartEvent) else -1
            if isinstance(event, yaml.AliasEvent) or depth > MAX_YAML_DEPTH:
                problem = f"aliases (*name) and more than {MAX_YAML_DEPTH} levels are not allowed"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(yaml.Mark, event.start_mark))
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FedwardError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise FedwardError(f"{source}: not valid YAML: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise FedwardError(f"{path} is larger than the limit of {MAX_YAML_BYTES // 1024} KB for a settings file.")
    found = parse_yaml(content, path)
    if not isinstance(found, dict):
        raise FedwardError(f"{path} must hold lines of `key: value`.")
    return found
