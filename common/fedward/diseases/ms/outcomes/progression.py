"""Relapses and confirmed EDSS worsening after a visit. Day 0 is the index visit."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedward.data.timeline import Timeline, at
from fedward.outcomes.follow_up import timed
from fedward.outcomes.rule import VISITS, Columns, Outcome, Rule, Visits
from fedward.study.endpoint import CENSORED, EVENT, Endpoint, Labelled

if TYPE_CHECKING:
    from fedward.data.table import Table

HORIZON = 183
# A six-month visit may come up to 30 days late.
LATE_HORIZON = 213
CONFIRMATION = 90
RECOVERY = 30
YEAR = 365

EDSS_SCALE = (0, *np.arange(1, 10.5, 0.5))
RELAPSES = "relapses"
SINCE_RELAPSE = "days_since_relapse"
_CONFIRMED = (
    "A rise is 1.5 from EDSS 0, 1.0 from 1.0-5.0 and 0.5 from 5.5 up. It is confirmed if every score holds it through "
    "the first scored visit that is {confirm_days} or more days later and not 0-30 days after a dated relapse."
)
_RISE = f"a confirmed EDSS rise in days 1-213 after the visit. {_CONFIRMED}"
_TIMED_RISE = (
    f"a confirmed EDSS rise within {{horizons}} days after the visit. {_CONFIRMED} Follow-up is censored at the last "
    "visit at which a rise could have been confirmed."
)


class ConfirmedEndpoint(Endpoint):
    """With horizons, the outcome is the time to the event. Without, it is a yes or no at six months."""

    confirm_days: int = Field(CONFIRMATION, ge=1, le=10 * YEAR)

    def check(self) -> None:
        if self.columns() or self.competing:
            raise ValueError(f"the rule '{self.rule}' takes no label, time, status or competing")


class Progression(Rule):
    settings: ClassVar[type[Endpoint]] = ConfirmedEndpoint
    words = f"The label is 1 for a relapse in days 1-183 (undated: reported in days 1-213) or {_RISE}"
    timed_words = f"The risk is that of a relapse or {_TIMED_RISE}"
    tables: ClassVar[dict[str, str]] = {RELAPSES: "relapse_date", "mri": "mri_date"}
    events = (RELAPSES,)
    features = ("edss", "relapse", "relapses_12m")
    counts_relapses = True

    @classmethod
    def in_words(cls, study: Labelled) -> str:
        return (cls.timed_words if study.horizons else cls.words).format_map(study.wording())

    def columns(self) -> list[str]:
        return ["edss", "relapse", SINCE_RELAPSE]

    def parse(self, tables: dict[str, "Table"], notes: list[str]) -> Columns:
        table = tables[VISITS]
        table.require(["edss"])
        edss = table.numbers("edss", low=0, high=10)
        between_steps = ~np.isin(edss, EDSS_SCALE) & ~np.isnan(edss)
        table.flag(between_steps, "edss", "is not on the EDSS scale: 0, 1, 1.5, 2 ... 10")
        given = [name for name in (SINCE_RELAPSE, "relapse") if name in table]
        sources = [tables[RELAPSES].source, *given] if RELAPSES in tables else given
        notes.extend(f"Relapses come from {sources[0]}, so the column {name} is not read." for name in sources[1:])
        if RELAPSES in tables:
            return {"edss": edss}
        if SINCE_RELAPSE in given:
            return {"edss": edss, SINCE_RELAPSE: np.rint(table.numbers(SINCE_RELAPSE, low=0, high=100 * YEAR))}
        if given:
            relapse = table.yes_no("relapse")
            if self.labelled and self.counts_relapses and len(table) and (table.text("relapse") == "").all():
                table.problems.add(
                    f'{table.source}: the column relapse is empty. If blank means no, map "" to 0 in `codes`.'
                )
            return {"edss": edss, "relapse": relapse}
        if self.counts_relapses:
            table.require(["relapse"])
            table.problems.add(
                "A table of relapse dates (`tables.relapses` in the mapping) can replace the column relapse."
            )
        else:
            notes.append("No relapses are recorded: both relapse features get the study's typical value.")
        return {"edss": edss}

    def derive(self, visits: Visits) -> Columns:
        line = visits.line
        if dated := _dated_relapses(visits):
            onset, known = dated
            expired = Timeline(onset.patient, np.maximum(known.day, onset.day + YEAR)).sorted()
            begin, end = line.span(known, first=0)
            visit, day = begin[begin < end], onset.day[begin < end]
            previous = np.where(line.first, line.day - HORIZON, line.previous(line.day))
            relapse = np.bincount(visit[day > previous[visit]], minlength=len(line)) > 0
            recent = known.sorted().count(line, last=0) - expired.count(line, last=0)
            return {"relapse": relapse.astype(float), "relapses_12m": recent.astype(float)}
        if "relapse" in visits.values:
            return {"relapses_12m": _reports(visits).count(line, 1 - YEAR, 0).astype(float)}
        return {}

    def unscorable(self, visits: Visits) -> Columns:
        return {"no EDSS at this visit": np.isnan(visits.values["edss"])}

    def outcome(self, visits: Visits) -> Outcome:
        line, edss = visits.line, visits.values["edss"]
        dated = _dated_relapses(visits)
        recovering = dated[0].count(line, -RECOVERY, 0) > 0 if dated else np.zeros(len(line), bool)
        relapse = _relapse_follows(visits, reported_within=LATE_HORIZON)

        real = ~np.isnan(edss)
        scored, scores = line.take(real), edss[real]
        # For each scored visit: the visit that could confirm it, and the lowest score up to there.
        steady = np.flatnonzero(~recovering[real])
        begin, end = scored.take(steady).span(scored, first=getattr(self.study.endpoint, "confirm_days", CONFIRMATION))
        confirmable = begin < end
        through = np.where(confirmable, np.append(steady, 0)[begin] + 1, scored.span(scored)[1])
        held = -_highest(-scores, np.arange(len(scored)), through)

        threshold = edss + np.select([edss == 0, edss < 5.5], [1.5, 1.0], 0.5)
        after_relapse = {f"0-{RECOVERY} days after a relapse": recovering}
        if self.study.horizons:
            relapses = (dated[0] if dated else _reports(visits)) if self.counts_relapses else None
            days, status = _time_to_event(line, threshold, scored.take(confirmable), held[confirmable], relapses)
            exclusions = after_relapse | {"no later visit at which a rise could be confirmed": ~(days > 0)}
            return timed(days, status, self.study.horizons, exclusions)
        begin, end = scored.span(line, 1, LATE_HORIZON)
        confirmed = _highest(np.where(confirmable, held, -np.inf), begin, end) >= threshold
        event = confirmed | relapse if self.counts_relapses else confirmed
        exclusions = {
            **after_relapse,
            f"no EDSS in days 1-{LATE_HORIZON}": begin == end,
            **_too_short(line),
            "an EDSS rise awaits confirmation": ~event & (_highest(held, begin, end) >= threshold),
        }
        return Outcome(event, exclusions, {"Relapse rate": relapse} if "relapse" in visits.values else {})


class Worsening(Progression):
    """A confirmed rise alone. Relapse dates, where there are any, still rule out index and confirming visits."""

    words = f"The label is 1 for {_RISE} A relapse alone is not an event."
    timed_words = f"The risk is that of {_TIMED_RISE} A relapse alone is not an event."
    counts_relapses = False


class Simple(Progression):
    settings = Endpoint
    words = (
        "The label is 1 for a relapse or an EDSS rise in days 1-183 after the visit. A rise is 1.0, or 0.5 from 5.5 "
        "up, and is still there at the first scored visit 90 or more days later. An unconfirmed rise counts as 0."
    )

    def outcome(self, visits: Visits) -> Outcome:
        line, edss = visits.line, visits.values["edss"]
        scored, scores = line.take(~np.isnan(edss)), edss[~np.isnan(edss)]
        begin, end = scored.span(scored, first=CONFIRMATION)
        held = np.minimum(scores, _highest(scores, begin, np.minimum(begin + 1, end)))
        confirmed = _highest(held, *scored.span(line, 1, HORIZON)) >= edss + np.where(edss < 5.5, 1.0, 0.5)
        relapse = _relapse_follows(visits, reported_within=HORIZON)
        return Outcome(confirmed | relapse, _too_short(line), {"Relapse rate": relapse})


RULES = {"progression": Progression, "edss": Worsening, "simple": Simple}


def _time_to_event(
    line: Timeline, threshold: np.ndarray, confirmable: Timeline, held: np.ndarray, relapses: Timeline | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each visit, the days to the first confirmed rise or relapse, or to the end of follow-up, and which it was."""
    begin, end = confirmable.span(line, first=1)
    followed = at(confirmable.day, np.where(begin < end, end - 1, -1)) - line.day
    event = np.full(len(line), np.nan) if relapses is None else _until_next(line, relapses)
    for level in np.unique(threshold[~np.isnan(threshold)]):
        own = threshold == level
        event[own] = np.fmin(event[own], _until_next(line.take(own), confirmable.take(held >= level)))
    return np.where(event <= followed, event, followed), np.where(event <= followed, EVENT, CENSORED)


def _until_next(line: Timeline, events: Timeline) -> np.ndarray:
    begin, end = events.span(line, first=1)
    return at(events.day, np.where(begin < end, begin, -1)) - line.day


def _too_short(line: Timeline) -> Columns:
    return {f"no visit at day {HORIZON} or later": line.count(line, first=HORIZON) == 0}


def _dated_relapses(visits: Visits) -> tuple[Timeline, Timeline] | None:
    """Each relapse's onset, sorted, and the day on which the record first shows it."""
    if RELAPSES in visits.events:
        return visits.events[RELAPSES], visits.events[RELAPSES]
    if SINCE_RELAPSE not in visits.values:
        return None
    since = visits.values[SINCE_RELAPSE]
    known = visits.line.take(~np.isnan(since))
    onset = Timeline(known.patient, known.day - since[~np.isnan(since)].astype(np.int64))
    distinct = np.unique(onset.key, return_index=True)[1]
    return onset.take(distinct), known.take(distinct)


def _reports(visits: Visits) -> Timeline:
    """The visits at which an undated relapse was reported."""
    return visits.line.take(visits.values.get("relapse", np.zeros(len(visits.line))) == 1)


def _relapse_follows(visits: Visits, *, reported_within: int) -> np.ndarray:
    dated = _dated_relapses(visits)
    relapses, last = (dated[0], HORIZON) if dated else (_reports(visits), reported_within)
    return relapses.count(visits.line, 1, last) > 0


def _highest(values: np.ndarray, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The maximum of each `values[begin:end]`, or -inf where that is empty."""
    highest = np.maximum.reduceat(np.append(values, -np.inf), np.column_stack([begin, end]).ravel())[::2]
    return np.where(begin < end, highest, -np.inf)
