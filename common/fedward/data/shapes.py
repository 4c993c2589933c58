"""Other shapes of table, each turned into the plain one: a row an observation, and a column a variable."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedward.data.codes import MISSING, among
from fedward.data.findings import some
from fedward.data.headers import fold, match
from fedward.data.sheet import Sheet
from fedward.errors import FedwardError
from fedward.study.mapping import Long, Mapping

# Headers that end or begin with these need no mapping.
EYES = {"OD": "OD", "OS": "OS"}


def filtered(sheet: Sheet, rows: dict[str, tuple[str, ...]]) -> Sheet:
    """Only the rows that have one of the given values under each header."""
    kept = {_place(sheet, header, "rows"): values for header, values in rows.items()}

    def read(places: Sequence[int]) -> pd.DataFrame:
        frame = sheet.read(list({*places, *kept}))
        chosen = np.ones(len(frame), bool)
        for at, values in kept.items():
            codes, distinct = pd.factorize(frame[at])
            written = pd.Series(distinct)
            chosen &= (among(written, values, ".") | among(_labelled(sheet, at, written), values, "."))[codes]
        if len(frame) and not chosen.any():
            sheet.problems.add(f"{sheet.source}: no row has the values that the mapping's `rows` asks for.")
        sheet.notes.append(f"{sheet.source}: the mapping's `rows` keeps {chosen.sum():,} of {len(frame):,} row(s).")
        return frame.loc[chosen, list(places)]

    return replace(sheet, read=read)


def widened(sheet: Sheet, long: Long) -> Sheet:
    """Each measurement of a long table gets a column. A row stays a row, with its value in that column alone."""
    name_at, value_at = _place(sheet, long.name, "long.name"), _place(sheet, long.value, "long.value")
    usual = [at for at, name in enumerate(sheet.names) if fold(name) in ("unit", "units")]
    unit_at = _place(sheet, long.unit, "long.unit") if long.unit else next(iter(usual), None)
    frame, width = sheet.read(range(len(sheet.names))), len(sheet.names)
    codes, distinct = pd.factorize(_labelled(sheet, name_at, frame[name_at]), sort=True)
    folded = [fold(name) for name in distinct]
    if long.names:
        column_of = {fold(name): column for name, column in long.names.items()}
        if lost := sorted(set(long.names.values()) - {column_of.get(name) for name in folded} - set(long.names)):
            sheet.problems.add(f"{sheet.source}: no row has a name that `long.names` gives for {', '.join(lost)}.")
    else:
        column_of = {key: name for key, name in zip(folded, distinct, strict=True) if key}
    place_of = {column: width + at for at, column in enumerate(dict.fromkeys(column_of.values()))}
    owner = np.array([place_of.get(column_of.get(name, ""), -1) for name in folded], int)[codes]
    names = [*sheet.names, *place_of]
    names[name_at], names[value_at] = f"{long.name} (names)", f"{long.value} (values)"

    def read(places: Sequence[int]) -> pd.DataFrame:
        measured = [at for at in places if at >= width]
        kept = np.isin(owner, measured) if measured else np.ones(len(frame), bool)
        if not kept.all():
            others = some(distinct[np.unique(codes[~kept])])
            sheet.notes.append(f"{sheet.source}: left out {np.sum(~kept):,} row(s) of other measurements: {others}.")
        rows, own = frame[kept], owner[kept]
        for at in measured if unit_at is not None else ():
            units = sorted(set(rows[unit_at][own == at].str.lower().unique()) - set(MISSING))
            if len(units) > 1:
                sheet.problems.add(f"{sheet.source}: {names[at]} has several units: {some(units)}. Convert it to one.")
            sheet.units.update({at: units[0]} if units else {})
        found = {at: rows[at] if at < width else rows[value_at].where(own == at, "") for at in places}
        return pd.DataFrame(found, index=rows.index)

    return replace(sheet, names=names, read=read, measurements=range(width, len(names)))


def stacked(sheet: Sheet, mapping: Mapping, key: str, columns: Sequence[str]) -> Sheet:
    """Samples that lie side by side, as IOP_OD and IOP_OS do, each get a row if they have a value."""
    header_of = {column: mapping.columns.get(column, column) for column in (key, *columns)}
    plain, samples = match(header_of.values(), sheet.names), mapping.samples or EYES
    if plain[header_of[key]] and not mapping.samples:
        return sheet
    parts: dict[str, dict[str, int]] = {}
    for column in (column for column in columns if mapping.samples or not plain[header_of[column]]):
        for sample, given in samples.items():
            if isinstance(given, dict):
                places = [_place(sheet, given[column], f"samples.{sample}")] if column in given else []
            else:
                either = match([f"{header_of[column]}_{given}", f"{given}_{header_of[column]}"], sheet.names)
                places = [at for found in either.values() for at in found]
            if len(places) > 1:
                raise FedwardError(f"{sheet.source}: {some(sheet.names[at] for at in places)} are each {column}.")
            if places:
                parts.setdefault(column, {})[sample] = places[0]
    for column, found in parts.items():
        if lacking := [sample for sample in samples if sample not in found]:
            raise FedwardError(f"{sheet.source} has {column} for {', '.join(found)}, but not for {', '.join(lacking)}.")
    if not parts:
        if mapping.samples:
            raise FedwardError(f"{sheet.source}: no header fits the mapping's `samples`: {some(sheet.names)}.")
        return sheet
    width, made = len(sheet.names), [header_of[column] for column in (key, *parts)]
    replaced = {at for header in made for at in plain[header]}
    names = [f"{name} (replaced)" if at in replaced else name for at, name in enumerate(sheet.names)]
    sides = dict(enumerate(parts.values(), width + 1))

    def read(places: Sequence[int]) -> pd.DataFrame:
        own = {at for found in sides.values() for at in found.values()}
        frame, blocks = sheet.read(list(own.union(at for at in places if at < width))), []
        for sample in samples:
            block = frame.assign(key=sample).rename(columns={"key": width})
            for at, found in sides.items():
                block[at] = frame[found[sample]]
            blocks.append(block.loc[~block[list(sides)].isin(MISSING).all(axis=1), list(places)])
        whole = pd.concat(blocks).sort_index(kind="stable")
        if empty := len(frame) - whole.index.nunique():
            sheet.notes.append(f"{sheet.source}: left out {empty:,} row(s) with no value for any {key}.")
        return whole

    shown = {at: " or ".join(sheet.names[each] for each in found.values()) for at, found in sides.items()}
    labels = {at: sheet.labels.get(next(iter(found.values())), {}) for at, found in sides.items()}
    return replace(sheet, names=[*names, *made], read=read, shown=shown, labels=sheet.labels | labels)


def _place(sheet: Sheet, header: str, key: str) -> int:
    if len(places := match([header], sheet.names)[header]) != 1:
        how_many = "several columns" if places else "no column"
        raise FedwardError(
            f"{sheet.source} has {how_many} '{header}' (the mapping's `{key}`): {some(sheet.names, 40)}."
        )
    return places[0]


def _labelled(sheet: Sheet, at: int, values: pd.Series) -> pd.Series:
    return values.replace(sheet.labels[at]) if at in sheet.labels else values
