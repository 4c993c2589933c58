"""Multiple sclerosis."""

from fedward.diseases import LabelRule

_RISE = (
    "a confirmed EDSS rise in days 1-213 after the visit. A rise is 1.5 from EDSS 0, 1.0 from 1.0-5.0 and 0.5 from 5.5 "
    "up. It is confirmed if every score holds it through the first scored visit that is 90 or more days later and not "
    "0-30 days after a dated relapse."
)

LABEL_RULES = {
    "progression": LabelRule(
        f"The label is 1 for a relapse in days 1-183 (undated: reported in days 1-213) or {_RISE}",
        f"{__name__}.label:Progression",
    ),
    "edss": LabelRule(f"The label is 1 for {_RISE} A relapse alone is not an event.", f"{__name__}.label:Worsening"),
    "simple": LabelRule(
        "The label is 1 for a relapse or an EDSS rise in days 1-183 after the visit. A rise is 1.0, or 0.5 from 5.5 "
        "up, and is still there at the first scored visit 90 or more days later. An unconfirmed rise counts as 0.",
        f"{__name__}.label:Simple",
    ),
}
