import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedward import diseases
from fedward.data.table import read_table
from fedward.diseases.ms import synth
from fedward.errors import FedwardError
from fedward.inputs.visits.windows import patient_column, read_windows, suggest_mapping, write_shards
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping, load_mapping

REPO = Path(__file__).parents[2]
EXAMPLES, PUBLIC = REPO / "examples", REPO.parent / "shared" / "data"
MS = load_study("ms")
MRI = ["t2_lesion_count", "t2_lesion_volume", "mri_activity"]
LIVER = {
    "name": "liver",
    "event_rate": 0.2,
    "time_axis": "day",
    "features": {"bili": {"centre": 1, "scale": 1, "log": True, "required": True}},
    "endpoint": {"time": "end", "status": "status", "event": [2], "censored": [0, 1], "horizon": 100},
}


@pytest.fixture
def cohort():
    return synth.cohort(40, seed=1)


@pytest.fixture
def read(tmp_path):
    def read(table, study=MS, mapping=None, labelled=True, **others):
        for name, content in {"visits": table, **others}.items():
            text = content if isinstance(content, str) else content.to_csv(index=False)
            (tmp_path / f"{name}.csv").write_text(text)
        return read_windows(study, tmp_path, Mapping(**mapping or {}), labelled=labelled)

    return read


def by_key(*found):
    return {
        tuple(key): (inputs.tobytes(), label)
        for samples in (windows.samples for windows in found)
        for key, inputs, label in zip(samples.keys.to_numpy(), samples.inputs(), samples.label, strict=True)
    }


def unscaled(found, name, study=MS):
    feature = study.features[name]
    column = found.samples.rows[:, [column.name for column in study.inputs()].index(name)].astype(float) * feature.scale
    values = (
        np.exp(column) * (feature.centre + feature.offset) - feature.offset if feature.log else column + feature.centre
    )
    return values.round(2).tolist()


def relapse_dates(cohort):
    relapses = cohort[cohort["relapse"] == 1]
    return relapses[["patient_id"]].assign(relapse_date=relapses["visit_date"] - pd.Timedelta(days=20))


@pytest.mark.parametrize("relapses", ["undated", "table", "days since"])
def test_no_later_visit_changes_a_windows_inputs(read, cohort, relapses):
    tables = {"mri": cohort[["patient_id", *MRI]].assign(mri_date=cohort["visit_date"] + pd.Timedelta(days=9))}
    tables["visits"] = cohort.drop(columns=MRI)
    if relapses == "table":
        tables["relapses"] = relapse_dates(cohort)
    if relapses == "days since":
        tables["visits"]["days_since_relapse"] = np.random.default_rng(0).integers(0, 500, len(cohort))
    whole = by_key(read(tables["visits"], labelled=False, **tables))
    for day in cohort["visit_date"].quantile([0.3, 0.6, 0.9]):
        past = {name: table[table.select_dtypes("datetime").iloc[:, 0] <= day] for name, table in tables.items()}
        expected = {key: value for key, value in whole.items() if pd.Timestamp(key[1]) <= day}
        assert by_key(read(past["visits"], labelled=False, **past)) == expected != {}


def test_a_patients_windows_depend_on_no_other_patient_and_on_no_row_order(read, cohort):
    whole = by_key(read(cohort))
    assert by_key(read(pd.concat([cohort, cohort[:30]]).sample(frac=1, random_state=0))) == whole
    for patient in sorted({patient for patient, _ in whole})[:5]:
        own = {key: value for key, value in whole.items() if key[0] == patient}
        assert by_key(read(cohort[cohort["patient_id"] == patient])) == own


def test_gaps_are_filled_from_the_past_and_otherwise_with_the_centre(read):
    found = read(
        "patient_id,visit_date,edss,relapse,t2_lesion_volume,disease_duration,dmt\n"
        "a,2020-01-01,2,1,,4,\na,2020-07-01,,0,3,,Tysabri®\na,2021-01-01,3.5,1,,,\nb,2020-01-01,9.5,0,,79,\n",
        labelled=False,
    )
    assert unscaled(found, "edss") == [2, 2, 3.5, 9.5]
    assert unscaled(found, "edss_change") == [0, 0, 1.5, 0]
    assert unscaled(found, "t2_lesion_volume") == [6, 3, 3, 6]
    assert unscaled(found, "disease_duration") == [4, 4.5, 5, 9 + 5 * 8]
    assert unscaled(found, "relapses_12m") == [1, 1, 1, 0]
    assert unscaled(found, "days_since_visit") == [180, 182, 184, 180]
    drug = [column.name for column in MS.inputs()].index("dmt=natalizumab")
    assert found.samples.rows[:, drug] == pytest.approx([0, 0.9, 0.9, 0])
    assert found.samples.window.tolist() == [[-1] * 9 + [0, 1, 2]]
    assert found.unscored["reason"].tolist() == [
        "the patient's first visit",
        "no EDSS at this visit",
        "the patient's first visit",
    ]


def test_dated_relapses_and_scans_reach_the_first_visit_on_or_after_them(read):
    found = read(
        "patient_id,visit_date,edss\na,2020-01-01,2\na,2020-07-01,2\na,2021-03-01,2\n",
        labelled=False,
        relapses="patient_id,relapse_date\na,2019-02-01\na,2020-02-01\na,2020-07-01\na,2021-03-02\nb,2020-01-01\n",
        mri="patient_id,date,t2_lesion_volume\na,2020-01-02,2000\na,2020-07-01,3000\na,2021-03-02,9000\n",
        mapping={"units": {"t2_lesion_volume": "mm3"}},
    )
    assert unscaled(found, "relapse") == [0, 1, 0]
    assert unscaled(found, "relapses_12m") == [1, 2, 1]
    assert unscaled(found, "t2_lesion_volume") == [6, 3, 3]
    assert any("patients with no visit" in note for note in found.findings.notes)


def test_rows_of_one_day_that_complete_each_other_become_one_visit(read, cohort):
    halves = pd.concat([cohort.drop(columns=MRI), cohort[["patient_id", "visit_date", *MRI]]])
    assert by_key(read(halves)) == by_key(read(cohort))


def test_every_problem_is_listed_at_once_with_its_file_row_and_cause(read):
    with pytest.raises(FedwardError) as error:
        read(
            "patient_id,visit_date,EDSS,Relapses,t2_lesion_volume,dmt,age_at_onset\n"
            "007,2020-01-01,11,0,4200,Aspirin,-1\n007,2020-02-30,2.3,0,,,\n8,2020-03-01,2,0,,,\n8,2020-03-01,3,0,,,\n",
            mri="patient_id,mri_date,t2_lesion_count\n7,2020-01-01,3\n",
        )
    for expected in [
        "visits.csv, row 2, column 'EDSS': '11' is outside 0 to 10",
        "row 3, column 'EDSS': '2.3' is not on the EDSS scale",
        "row 3, column 'visit_date': '2020-02-30' is not a date",
        "row 5, column 'EDSS': differs from row 4",
        "'4200' is outside 0 to 200",
        "mm3",
        "'Aspirin' is none of",
        "'-1' is outside",
        "no column 'relapse'",
        "relapse: Relapses",
        "mri.csv, row 2, column 'patient_id': '7' differs from an id in the visit table",
    ]:
        assert expected in str(error.value)


def test_a_99_that_could_be_real_is_pointed_out_and_can_be_declared_missing(read, cohort):
    cohort["t2_lesion_count"] = cohort["t2_lesion_count"].clip(upper=60)
    coded = cohort.fillna({"t2_lesion_count": 99})
    assert any("highest value is 99" in note for note in read(coded).findings.notes)
    assert by_key(read(coded, mapping={"codes": {"t2_lesion_count": {99: None}}})) == by_key(read(cohort))


@pytest.mark.parametrize("rows", ["", "a,2020-01-01,2,0\n", "a,2020-01-01,,0\na,2020-02-01,,0\n"])
def test_no_eligible_window_is_an_error_unless_it_is_allowed(tmp_path, read, rows):
    with pytest.raises(FedwardError, match="no eligible window"):
        read("patient_id,visit_date,edss,relapse\n" + rows)
    samples = read_windows(MS, tmp_path, Mapping(), allow_empty=True).samples
    assert samples.inputs().shape == (0, 12, len(MS.inputs()) + 1)


def test_only_the_edss_endpoint_does_without_relapses(read, cohort):
    without = cohort.drop(columns="relapse")
    study = load_study("ms", ["endpoint=edss"])
    assert read(without, study).samples.label.tolist() == read(cohort, study).samples.label.tolist()
    with pytest.raises(FedwardError, match="no column 'relapse'"):
        read(without)


def test_inclusion_criteria_apply_at_the_index_visit(read, cohort):
    study = load_study("ms", ["include={edss: {min: 2, max: 4}, sex: {one_of: [F]}}"])
    chosen = cohort[cohort["edss"].between(2, 4) & (cohort["sex"] == "F")]
    keys = set(zip(chosen["patient_id"], chosen["visit_date"].astype(str), strict=True))
    assert by_key(read(cohort, study)) == {key: value for key, value in by_key(read(cohort)).items() if key in keys}


def test_a_censored_visit_keeps_its_follow_up_and_predict_needs_no_outcome(read):
    ends = {
        "dies": (110, 2),
        "dies later": (111, 2),
        "lost": (109, 0),
        "lives": (110, 1),
        "ended": (10, 2),
        "open": ("", ""),
    }
    rows = [(name, day, 2, *end) for name, end in ends.items() for day in (0, 10)]
    table, study = (
        pd.DataFrame(rows, columns=["patient_id", "visit_date", "bili", "end", "status"]),
        parse_study(LIVER, ""),
    )
    samples = read(table, study).samples
    assert list(samples.keys["patient_id"]) == ["dies", "dies later", "lives", "lost"]
    assert samples.follow_up.tolist() == [[100, 1], [101, 1], [100, 0], [99, 0]]
    assert samples.label.tolist() == [1, 0, 0, 0]
    assert len(read(table.drop(columns=["end", "status"]), study, labelled=False).samples) == len(ends)
    table.loc[1, "status"] = 0
    with pytest.raises(FedwardError, match="row 3, column 'status'"):
        read(table, study)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": {"end": {"centre": 1, "scale": 1}}}, "cannot be a feature"),
        ({"features": {"bili": {"log": True}}}, "needs a centre and a scale"),
        ({"endpoint": "progresion"}, "none of.*progression"),
        ({"endpoint": {"time": "end"}}, "needs time, status and horizon"),
        ({"include": {"age": {"min": 18}}}, "not a feature"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused(change, message):
    with pytest.raises(FedwardError, match=message):
        parse_study(LIVER | change, "study.yaml")


def test_a_registry_export_and_its_shards_give_the_windows_of_the_clean_tables(tmp_path, read, cohort):
    expected = by_key(read(cohort.drop(columns="relapse"), relapses=relapse_dates(cohort)))
    (tmp_path / "export").mkdir()
    mapping = load_mapping(EXAMPLES / "mappings" / "registry.yaml")
    coded = cohort.assign(edss=cohort["edss"].fillna(99), sex=cohort["sex"].map({"M": 1, "F": 2}), Größe=170)
    scans = cohort[["patient_id", *MRI]].assign(mri_date=cohort["visit_date"], t2_lesion_volume=cohort[MRI[1]] * 1000)
    for name, file, table in [
        ("visits", "besuche", coded.drop(columns=[*MRI, "relapse"])),
        ("relapses", "schuebe", relapse_dates(cohort)),
        ("mri", "mrt", scans.round({MRI[1]: 0})),
    ]:
        style = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "na_rep": "k.A.", "encoding": "cp1252"}
        table.rename(columns=mapping.for_table(name).columns).to_csv(
            tmp_path / "export" / f"{file}.csv", index=False, **style
        )
    data = tmp_path / "export" / "besuche.csv"
    found = read_windows(MS, data, mapping)
    assert by_key(found) == by_key(read_windows(MS, data, found.mapping)) == expected

    sites = patient_column(MS, data, mapping, "site")
    assert sites == dict(zip(cohort["patient_id"], cohort["site"], strict=True))
    folders = {site: tmp_path / site for site in {*sites.values(), "empty"}}
    for site, shard in write_shards(MS, data, mapping, sites, folders).items():
        own = {key: value for key, value in expected.items() if sites[key[0]] == site}
        assert by_key(read_windows(MS, *shard, allow_empty=True)) == own
        assert all(
            sites[patient] == site for path in folders[site].iterdir() for patient in pd.read_csv(path)["patient_id"]
        )


def test_a_workbook_can_hold_the_relapse_table_on_another_sheet(tmp_path, read, cohort):
    with pd.ExcelWriter(tmp_path / "all.xlsx") as book:
        relapse_dates(cohort).to_excel(book, sheet_name="Attacks", index=False)
        cohort.to_excel(book, sheet_name="Clinic", index=False)
    found = read_windows(MS, tmp_path / "all.xlsx", Mapping(tables={"relapses": Mapping(sheet="Attacks")}))
    assert by_key(found) == by_key(read(cohort, relapses=relapse_dates(cohort)))


def test_a_suggested_mapping_reads_the_renamed_table(tmp_path, read, cohort):
    expected = by_key(read(cohort))
    names = {
        "patient_id": "ID",
        "visit_date": "Date of visit",
        "edss": "EDSS score",
        "sex": "Gender",
        "dmt": "DMT class",
    }
    cohort.rename(columns=names).to_csv(tmp_path / "visits.csv", index=False)
    assert by_key(read_windows(MS, tmp_path, suggest_mapping(MS, tmp_path, Mapping()))) == expected


def test_a_synthetic_cohort_follows_its_seed_and_the_presets_event_rate(tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        diseases.synthesise("ms", tmp_path / f"{name}.csv", patients=None, seed=seed)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text() != (tmp_path / "c.csv").read_text()
    found = read_windows(MS, tmp_path / "a.csv", Mapping())
    assert found.findings.counts["Patients"] == 517
    assert found.samples.label.mean() == pytest.approx(MS.event_rate, abs=0.05)


def test_loading_a_study_imports_no_table_library():
    code = "import sys, fedward.study.load as load; load.load_study('ms').label_rule(); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public data sets")
def test_public_tables_are_read_as_they_stand():
    for study, data, mapping, sizes in [
        (EXAMPLES / "pbcseq.yaml", "pbcseq/pbcseq.csv", None, (312, 1945)),
        ("ms", "msprog/MSprog_toydata_visits.csv", "msprog", (7, 57)),
        (EXAMPLES / "ms-edss.yaml", "msoutcomes/sample.csv", "msoutcomes", (40, 798)),
    ]:
        mapping = load_mapping(mapping and EXAMPLES / "mappings" / f"{mapping}.yaml")
        counts = read_windows(load_study(study), PUBLIC / data, mapping).findings.counts
        assert (counts["Patients"], counts["Visits"]) == sizes
    assert read_table(PUBLIC / "kim2017/ds_whole.csv", Mapping()).yes_no("glaucoma").sum() == 297
    grape = PUBLIC / "grape/VF and clinical information.xlsx"
    assert len(read_table(grape, Mapping(sheet="Baseline", header_rows=2), required=["Subject Number"])) == 263
