"""The part of a vertical study that says which modalities exist and how each is read."""

from fedward.study.settings import Name, Settings

QUALITY_INDICATORS = 2


class Modality(Settings):
    kind: str

    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError


class Modalities(Settings):
    modalities: dict[Name, Modality]
    sample_key: str | None = None
