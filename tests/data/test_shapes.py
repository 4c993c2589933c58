"""The shapes in which registries export their tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedward.data.table import read_table
from fedward.data.timeline import Timeline
from fedward.data.typed import Frame
from fedward.diseases.ms import synth
from fedward.errors import FedwardError
from fedward.inputs import modalities
from fedward.inputs.visits.episodes import at_visits
from fedward.inputs.visits.windows import read_windows, write_shards
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities

MS, DRUGS = load_study("ms"), list(load_study("ms").features["dmt"].levels)
DAYS = ["2020-01-15", "2020-06-20", "2020-12-18", "2021-06-14", "2021-12-13"]
VISITS = "patient_id,visit_date,edss,relapse|" + "|".join(f"A,{day},2,0" for day in DAYS)
NUMBER = {"centre": 17, "scale": 4}
EYES = Modalities.parse(
    {"sample_key": "eye", "modalities": {"clinic": {"kind": "table", "numeric": {"iop": NUMBER, "age": NUMBER}}}}, ""
)


def write(folder, **tables):
    for name, table in tables.items():
        text = table.replace("|", "\n") if isinstance(table, str) else table.to_csv(index=False)
        (folder / f"{name}.csv").write_text(text)


@pytest.fixture
def read(tmp_path):
    """The windows of some tables, which must also be those of a simulated site's copy, and of a later run."""

    def read(study=MS, mapping=None, **tables):
        write(tmp_path, **tables)
        found = read_windows(study, tmp_path, Mapping(**mapping or {}), allow_empty=True)
        sites = dict.fromkeys(found.visits.ids, "site")
        shard = write_shards(study, tmp_path, found.mapping, sites, {"site": tmp_path / "site"})["site"]
        for data, stored in (shard, (tmp_path, found.mapping)):
            again = read_windows(study, data, Mapping.model_validate_json(stored.model_dump_json()), allow_empty=True)
            assert same(again, found)
        return found

    return read


def same(first, second):
    pairs = ((getattr(first.samples, part), getattr(second.samples, part)) for part in ("rows", "label", "window"))
    return all(np.array_equal(*pair) for pair in pairs) and first.samples.keys.equals(second.samples.keys)


def drugs(found):
    return [DRUGS[int(place)] for place in found.observed["dmt"]]


def test_a_registrys_tables_give_ages_durations_and_each_visits_drug(read):
    found = read(
        visits=VISITS,
        patients="patient_id,sex,birth_date,onset_date,edss|A,F,1985-04-02,2015-04-02,7|B,M,1990,2019,1",
        treatments="patient_id,dmt,start_date,stop_date|A,Rebif,2018-03-01,2020-05-01|A,Tysabri,2020-09-01,2021-10-01",
    )
    assert found.observed["age_at_onset"].tolist() == [30] * 5 and found.observed["sex"].tolist() == [0] * 5
    years = (pd.to_datetime(DAYS) - pd.Timestamp("2015-04-02")).days / 365.25
    assert found.observed["disease_duration"] == pytest.approx(years, abs=0.01)
    assert drugs(found) == ["interferon", "none", "natalizumab", "natalizumab", "none"]
    assert found.observed["edss"].tolist() == [2] * 5 and any("edss is not read" in n for n in found.findings.notes)


def test_what_lies_after_a_visit_does_not_reach_it(read):
    found = read(
        visits=VISITS.replace("relapse", "relapse,dmt").replace(",0", ",0,"),
        patients="patient_id,birth_date,onset_date,dmt|A,1985-04-02,2020-07-01,Ocrevus",
    )
    assert np.isnan(found.observed["age_at_onset"]).tolist() == [True, True, False, False, False]
    assert np.isnan(found.observed["dmt"]).all()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"patients": "patient_id,sex|A,F|A,M"}, "row 3.*differs from row 2, of the same patient"),
        ({"patients": "patient_id,sex|a,F"}, "'a' differs from an id in the visit table"),
        ({"patients": "patient_id,birth_date,onset_date|A,2016-01-01,2015-01-01"}, "Patient A.*age_at_onset -1.0"),
        ({"treatments": "patient_id,dmt,start_date,End date|A,Rebif,2018-03-01,"}, "stop_date: End date"),
        ({"treatments": "patient_id,dmt,start_date,stop_date|A,Rebif,2018-03-01,2017-01-01"}, "before the episode's"),
        ({"treatments": "patient_id,dmt,start_date,stop_date|A,,2018-03-01,"}, "does not say what"),
        ({"treatments": "patient_id,dmt,start_date,stop_date|A,ifn,2018-03-01,|A,ga,2018-03-01,"}, "same day"),
        ({"treatments": "patient_id,mri_activity,start_date,stop_date|A,1,2018-03-01,"}, "`otherwise"),
        ({"visits": f"{VISITS}|A,,3,0"}, "row 7.*is no date"),
        ({"visits": "patient_id,visit_date,edss,relapse,dmt|A,2020-01-01,2,0,ifn|A,,,,ga"}, "row 3.*is no date"),
    ],
)
def test_tables_that_contradict_themselves_or_leave_a_doubt_are_refused(read, tables, message):
    with pytest.raises(FedwardError, match=f"(?s){message}"):
        read(**{"visits": VISITS} | tables)


def test_an_episode_may_be_open_and_a_mapping_says_what_holds_outside(read):
    found = read(
        mapping={"tables": {"scans": {"columns": {"stop_date": "to"}, "otherwise": {"mri_activity": "no"}}}},
        visits=VISITS,
        scans="patient_id,mri_activity,start_date,to|A,1,2020-06-20,2020-12-18|A,1,2021-12-01,9999-12-31",
    )
    assert found.observed["mri_activity"].tolist() == [0, 1, 1, 0, 1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.dictionaries(st.tuples(st.integers(0, 2), st.integers(0, 12)), st.none() | st.integers(0, 9), max_size=9))
def test_the_episode_that_began_last_among_those_that_hold_counts(lengths):
    episodes = [
        (patient, start, np.nan if days is None else start + days) for (patient, start), days in lengths.items()
    ]
    visits = Timeline(np.repeat(np.arange(3), 20), np.tile(np.arange(20), 3))

    def holds(episode, patient, day):
        followed = any(other[0] == patient and episode[1] < other[1] <= day for other in episodes)
        return (
            episode[0] == patient
            and episode[1] <= day
            and (not followed if np.isnan(episode[2]) else day <= episode[2])
        )

    expected = [
        max(
            (row for row, each in enumerate(episodes) if holds(each, *visit)),
            key=lambda row: episodes[row][1],
            default=-1,
        )
        for visit in zip(visits.patient, visits.day, strict=True)
    ]
    patient, start, stop = np.array(episodes).reshape(-1, 3).T
    table = read_table(Frame("episodes", pd.DataFrame({"x": np.zeros(len(start))})), Mapping())
    assert at_visits(table, patient.astype(int), start, stop, "x", np.zeros(len(start)), visits).tolist() == expected


@pytest.mark.parametrize("by_mapping", [False, True])
def test_redcaps_forms_become_patients_visits_relapses_scans_and_treatments(read, by_mapping):
    scan = "taken" if by_mapping else "mri_date"
    forms = [
        {"sex": "F", "birth_date": "1985-04-02", "onset_date": "2015-04-02"},
        *({"form": "visit", "visit_date": day, "edss": 2} for day in DAYS),
        {"form": "visit"},
        {"form": "relapse", "relapse_date": "2020-08-01"},
        {"form": "scan", scan: "2020-05-01", "t2_lesion_count": 9},
        {"form": "therapy", "dmt": "Tysabri", "start_date": "2021-01-01", "stop_date": None},
    ]
    export = pd.DataFrame(forms).assign(record_id=1).rename(columns={"form": "redcap_repeat_instrument"})
    mapping = {"columns": {"patient_id": "record_id"}}
    if by_mapping:
        with pytest.raises(FedwardError, match=r"row 10.*is no date"):
            read(mapping=mapping, visits=export)
        mapping["tables"] = {"mri": {"rows": {"redcap_repeat_instrument": "scan"}, "columns": {"mri_date": scan}}}
    found = read(mapping=mapping, visits=export)
    assert found.observed["sex"].tolist() == [0] * 5 and found.observed["age_at_onset"].tolist() == [30] * 5
    assert found.observed["relapse"].tolist() == [0, 0, 1, 0, 0]
    assert np.nan_to_num(found.observed["t2_lesion_count"]).tolist() == [0, 9, 0, 0, 0]
    assert drugs(found) == ["none", "none", "none", "natalizumab", "natalizumab"]


def test_a_long_table_gives_the_windows_of_its_wide_form(read):
    wide = synth.cohort(12, 0).drop(columns="site")
    long = wide.melt(["patient_id", "visit_date"], var_name="Test", value_name="Result").dropna()
    long["Test"] = long["Test"].replace({"edss": "EDSS total"})
    other = long[:1].assign(Test="weight", visit_date=pd.Timestamp("2001-01-01"))
    mapping = {"long": {"name": "Test", "value": "Result"}, "columns": {"edss": "edss total"}}
    found = read(mapping=mapping, visits=pd.concat([long, other]).sample(frac=1, random_state=0))
    assert same(found, read(visits=wide)) and any("other measurements: 'weight'" in n for n in found.findings.notes)


def test_a_long_tables_units_are_never_mixed_or_passed_over(read):
    labs = "patient_id,date,code,value,unit|A,2020-01-01,11-1,2000,mm3|A,2020-06-01,11-2,3000,mm3"
    entry = {"long": {"name": "code", "value": "value", "names": dict.fromkeys(["11-1", "11-2"], "t2_lesion_volume")}}
    with pytest.raises(FedwardError, match=r"is in mm3\. Put `units"):
        read(mapping={"tables": {"labs": entry}}, visits=VISITS, labs=labs)
    mapping = {"tables": {"labs": entry | {"units": {"t2_lesion_volume": "mm3"}}}}
    assert read(mapping=mapping, visits=VISITS, labs=labs).observed["t2_lesion_volume"][:2].tolist() == [2, 3]
    with pytest.raises(FedwardError, match="several units: 'ml', 'mm3'"):
        read(mapping=mapping, visits=VISITS, labs=labs.replace("3000,mm3", "3,ml"))


def test_the_outcome_may_be_in_the_table_of_patients_or_come_from_dates(read, tmp_path):
    fields = {"name": "a", "event_rate": 0.2, "features": {"age": NUMBER}}
    fields["endpoint"] = {"time": "end", "status": "died", "horizon": 400}
    patients = "patient_id,birth_date,seen,end,died|A,2000-01-15,2020-01-15,2021-01-15,1"
    found = read(parse_study(fields, ""), visits=VISITS, patients=patients)
    assert found.samples.follow_up.tolist() == [[209, 1], [28, 1]] and found.observed["age"][0] == 20

    (tmp_path / "visits.csv").unlink()
    mapping = {"columns": {"visit_date": "seen"}, "days_between": {"end": ["visit_date", "last"]}}
    patients = patients.replace("end", "last")
    found = read(parse_study(fields | {"time_axis": "none"}, ""), mapping, patients=patients)
    assert found.samples.follow_up.tolist() == [[366, 1]] and found.observed["age"].tolist() == [20]


@pytest.mark.parametrize(
    ("header", "samples"),
    [
        ("IOP_OD,IOP_OS", {}),
        ("od iop,os iop", {}),
        ("IOP (right),IOP (left)", {"OD": "right", "OS": "left"}),
        ("Tr,Tl", {"OD": {"iop": "Tr"}, "OS": {"iop": "Tl"}}),
    ],
)
def test_eyes_in_columns_become_samples(tmp_path, header, samples):
    rows = "A,1960-03-01,2020-03-01,26,14|B,1950-03-01,2020-03-01,15,NA"
    write(
        tmp_path, clinic=f"patient_id,birth_date,date,{header}|{rows}", labels="patient_id,label_OD,label_OS|A,1,0|B,,1"
    )
    mapping, site = Mapping(tables={"clinic": {"samples": samples}}), tmp_path / "site"
    stored = modalities.write_shards(EYES, tmp_path, mapping, {"a": {"clinic": {"A", "B"}}}, {"a": site})["a"]
    for source in ((tmp_path, mapping), (site, stored)):
        reader = modalities.read_modality(EYES, "clinic", *source).reader
        found = sorted(reader.keys.drop(columns="date").assign(**reader.measured.given).to_numpy().tolist())
        assert found == [["A", "OD", 26, 60], ["A", "OS", 14, 60], ["B", "OD", 15, 70]]
    labels = modalities.read_labels(EYES, tmp_path, mapping).frame
    assert labels[["sample", "label"]].to_numpy().tolist() == [["OD", 1], ["OS", 0], ["OS", 1]]


def test_one_eyes_column_without_the_others_is_refused(tmp_path):
    write(tmp_path, clinic="patient_id,age,IOP_OD,IOP_0S|A,60,26,14")
    with pytest.raises(FedwardError, match="has iop for OD, but not for OS"):
        modalities.read_modality(EYES, "clinic", tmp_path, Mapping())
