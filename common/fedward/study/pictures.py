"""What a site's mapping says of its pictures, where their own tags do not."""

from typing import Self

from pydantic import model_validator

from fedward.study.settings import Settings


class Pictures(Settings):
    # The values of black and white in a picture of more than 8 bits whose tags give no range.
    range: tuple[float, float] | None = None
    # The pictures are stored as negatives, and their tags do not say so.
    invert: bool = False
    # The DICOM tag that holds the tables' patient_id. None, if no tag does.
    patient_tag: str | None = "PatientID"

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("range goes from black to a higher value for white. For negatives, add `invert: true`")
        if self.patient_tag not in (None, "PatientID"):
            from pydicom.datadict import keyword_dict

            if self.patient_tag not in keyword_dict:
                raise ValueError(f"patient_tag: '{self.patient_tag}' is not a DICOM keyword, such as OtherPatientIDs")
        return self
