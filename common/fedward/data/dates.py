"""Dates as people write them. A time of day and its zone are dropped: the date is the one written."""

import datetime

import numpy as np
import pandas as pd

from fedward.study.mapping import DAY_ZERO, DateOrder

NO_DATE = np.datetime64("NaT", "D")
# What spreadsheets, databases and their users put where there is no date.
_PLACEHOLDERS = np.array(
    [
        *("0001-01-01", "1111-11-11", "1582-10-14", "1582-10-15", "1601-01-01", "1753-01-01", "1800-01-01"),
        *("1840-12-31", "1899-12-29", "1899-12-30", "1899-12-31", "1900-01-01", "1901-01-01", "1904-01-01"),
        *("2099-12-31", "2999-12-31", "3000-01-01", "4712-12-31", "8888-08-08", "9999-01-01", "9999-09-09"),
        "9999-12-31",
    ],
    "datetime64[D]",
)
_IMPOSSIBLE = r"0+( 0+ 0+)?|1900 0?1 0?0|0?0 (0?1|jan) (19)?00|0?1 0?0 (19)?00|9999 99 99|99 99 9999|9{8}|00:00(:00)?"
# Day 0 in SAS and Stata, and in Unix. People were born on them, but no visit in a present-day export is likely.
DOUBTFUL = np.array(["1960-01-01", "1970-01-01"], "datetime64[D]")

_TIME = r"(?i)(T|:|,? +)\d{1,2}:\d{2}(:\d{2}([.,]\d+)?)? ?([AP]M)? ?(Z|UTC|GMT|[+-]\d{2}(:?\d{2})?)?$"
# HL7 and DICOM run the time on from the date.
_COMPACT_TIME = r"^(\d{8})T?([01]\d|2[0-3])[0-5]\d([0-5]\d(\.\d+)?)?(Z|[+-]\d{4})?$"
_PLAIN = {
    r"\d{4} \d{1,2} \d{1,2}": ("%Y %m %d",),
    r"\d{4} [a-z]+ \d{1,2}": ("%Y %b %d", "%Y %B %d"),
    r"(18|19|20)\d{6}|(0001|1753|2999|9999)\d{4}": ("%Y%m%d",),
    r"\d{1,2} [a-z]+ \d{4}": ("%d %b %Y", "%d %B %Y"),
    r"\d{1,2}[a-z]{3}\d{4}": ("%d%b%Y",),
    r"\d{1,2}[a-z]{3}\d{2}": ("%d%b%y",),
    r"[a-z]+ \d{1,2} \d{4}": ("%b %d %Y", "%B %d %Y"),
    r"[a-z]+ \d{1,2} \d{2}": ("%b %d %y", "%B %d %y"),
}
_LONG, _SHORT, _NAMED = r"\d{1,2} \d{1,2} \d{4}", r"\d{1,2} \d{1,2} \d{2}", r"\d{1,2} [a-z]+ \d{2}"
_DAY_FIRST = {_NAMED: ("%d %b %y", "%d %B %y")}
_ORDERED = {
    "dmy": {_LONG: ("%d %m %Y",), _SHORT: ("%d %m %y",), r"\d{4}(19|20)\d{2}": ("%d%m%Y",), **_DAY_FIRST},
    "mdy": {_LONG: ("%m %d %Y",), _SHORT: ("%m %d %y",), r"\d{4}(19|20)\d{2}": ("%m%d%Y",), **_DAY_FIRST},
    "ymd": {r"\d{2} \d{1,2} \d{1,2}": ("%y %m %d",), r"\d{2} [a-z]+ \d{1,2}": ("%y %b %d", "%y %B %d")},
}
# A year, or a month and its year, stands for its middle.
_PARTIAL = {r"\d{4}": ("%Y", 182), r"\d{4} \d{1,2}": ("%Y %m", 14), r"\d{1,2} \d{4}": ("%m %Y", 14)}


def today() -> np.datetime64:
    return np.datetime64(datetime.date.today())


def _parts(values: pd.Series) -> pd.Series:
    dates = values.str.replace(_TIME, "", regex=True).str.replace(_COMPACT_TIME, r"\1", regex=True)
    return dates.str.lower().str.replace(r"[-/., ]+", " ", regex=True).str.replace("sept ", "sep ").str.strip()


def date_order(values: pd.Series) -> DateOrder:
    """The order that most values with a part above 12 show, or `iso` if none decides. Placeholders have no say."""
    if (values := values[values.str.match(r"\d{1,2}\D+\d{1,2}\D+\d{4}")]).empty:
        return "iso"
    pairs = _parts(values).str.extract(r"^(\d{1,2}) (\d{1,2}) (?:19|20[0-8])\d+$").dropna().astype(int)
    day_first, month_first = (pairs > 12).sum()
    return "iso" if day_first == month_first else "dmy" if day_first > month_first else "mdy"


def needs_order(values: pd.Series) -> np.ndarray:
    """Which values cannot be read without knowing the order of day, month and year."""
    return _parts(values).str.fullmatch(f"{_LONG}|{_SHORT}|{_NAMED}").to_numpy(bool)


def half_converted(text: np.ndarray, dates: np.ndarray) -> bool:
    """Excel under another country's settings makes dates of the values that fit its order, and leaves the rest."""
    day = pd.DatetimeIndex(dates).day.to_numpy()
    return bool(text.any() and (day[text] > 12).all() and (day[~text] <= 12).any() and not (day[~text] > 12).any())


def is_placeholder(values: pd.Series, dates: np.ndarray) -> np.ndarray:
    found, unread = np.isin(dates, _PLACEHOLDERS), np.isnat(dates) & (values != "").to_numpy(bool)
    if not unread.any():
        return found
    for order in ("dmy", "mdy"):
        found[unread] |= np.isin(parse_dates(values[unread], order), _PLACEHOLDERS)
    found[unread] |= _parts(values[unread]).str.fullmatch(_IMPOSSIBLE).to_numpy(bool)
    return found


def parse_dates(values: pd.Series, order: DateOrder | None, *, long_ago: bool = False) -> np.ndarray:
    """datetime64[D], NaT where a value is not a date. A date `long_ago`, such as a birth, may lack its day or month."""
    codes, distinct = pd.factorize(_parts(values))
    dates, written = np.full(len(distinct), NO_DATE), distinct != ""
    for shape, layouts in (_PLAIN | _ORDERED.get(order or "", {})).items():
        for layout in layouts if np.isnat(dates[written]).any() else ():
            if (chosen := distinct.str.fullmatch(shape) & np.isnat(dates)).any():
                dates[chosen] = _parse(distinct[chosen], layout, long_ago)
    for shape, (layout, days) in _PARTIAL.items() if long_ago else ():
        chosen = distinct.str.fullmatch(shape)
        start = _parse(distinct[chosen], layout, long_ago)
        dates[chosen] = np.minimum(start + days, np.maximum(start, today()))
    return dates[codes]


def parse_formatted(values: pd.Series, layout: str, *, long_ago: bool = False) -> np.ndarray:
    """By a mapping's `date_format`. A cell that is a date by its type is written 2020-12-31, and is read too."""
    if layout in DAY_ZERO:
        days = values.where(values.str.fullmatch(r"-?\d{1,7}([.,]\d+)?")).str.replace(",", ".").astype("float64")
        dates = np.datetime64(DAY_ZERO[layout]) + np.floor(days.to_numpy()).astype("timedelta64[D]")
    else:
        # pandas moves a time with a zone to UTC, which can change its date.
        zoned = values.str.replace(r"(Z|[+-]\d{2}:?\d{2})$", "", regex=True) if "%z" in layout else values
        dates = _parse(zoned, layout.replace("%z", ""), long_ago)
        dates = np.where(np.isnat(dates), _parse(values.str.replace(_TIME, "", regex=True), layout, long_ago), dates)
    typed = np.isnat(dates) & values.str.match(r"\d{4}-\d{2}-\d{2}").to_numpy(bool) & (not layout.startswith("%Y-%d"))
    dates[typed] = parse_dates(values[typed], "iso")
    return dates


def _parse(values: pd.Series | pd.Index, layout: str, long_ago: bool) -> np.ndarray:
    """A two-digit year is 1969 to 2068. One `long_ago` is in the last hundred years."""
    dates = pd.DatetimeIndex(pd.to_datetime(values, format=layout, errors="coerce")).as_unit("s")
    if long_ago and "%y" in layout:
        dates = dates.where(~(dates > today()), dates - pd.DateOffset(years=100))
    return dates.to_numpy("datetime64[D]")
