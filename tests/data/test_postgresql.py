"""A real PostgreSQL server, which these tests start, with a made-up cohort in the tables of OMOP CDM 5.4."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psycopg
import pytest
from typer.testing import CliRunner

from fedward.diseases.ms import synth
from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows
from fedward.location import PASSWORD_VARIABLE, Database, Frames
from fedward.study.load import load_study
from fedward.study.mapping import Mapping, load_mapping
from fedward_deploy import api
from fedward_deploy.cli import app
from fedward_deploy.simulate import free_port
from harness import Network

INITDB = shutil.which("initdb") or max(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)
pytestmark = pytest.mark.skipif(not INITDB, reason="needs PostgreSQL's server")

OMOP, MS, PASSWORD = Path(__file__).parents[2] / "examples/mappings/omop.yaml", load_study("ms"), "s3cret/p@ss:word"
# The columns of the CDM that the mapping reads.
SCHEMA = """
CREATE SCHEMA cdm; SET search_path = cdm;
CREATE TABLE person (person_id int, gender_concept_id int, year_of_birth int, month_of_birth int, day_of_birth int);
CREATE TABLE measurement (person_id int, measurement_concept_id int, measurement_date date, value_as_number numeric);
CREATE TABLE observation (person_id int, observation_concept_id int, observation_date date, value_as_number numeric);
CREATE TABLE condition_occurrence (person_id int, condition_concept_id int, condition_start_date date);
CREATE TABLE drug_era (person_id int, drug_concept_id int, drug_era_start_date date, drug_era_end_date date);
CREATE TABLE concept (concept_id int, concept_name varchar(255), vocabulary_id varchar(20), concept_code varchar(50));
CREATE TABLE concept_ancestor (ancestor_concept_id int, descendant_concept_id int);
CREATE SEQUENCE counter;
INSERT INTO concept VALUES (1, 'EDSS', 'SNOMED', '273554001'), (2, 'MS', 'SNOMED', '24700007'),
  (3, 'Relapse', 'SNOMED', '192929006'), (4, 'Natalizumab', 'RxNorm', '4'), (5, 'aspirin', 'RxNorm', '5');
INSERT INTO concept_ancestor VALUES (2, 2), (2, 3), (3, 3);
"""


def registry():
    """The cohort as fedward's own tables."""
    cohort, day = synth.cohort(40, 1).dropna(subset="edss"), pd.Timedelta(days=1)
    cohort["patient_id"] = pd.factorize(cohort["patient_id"])[0]
    first, relapsed = cohort.groupby("patient_id", as_index=False).first(), cohort[cohort["relapse"] == 1]
    ids, start = first[["patient_id"]], first["visit_date"]
    return {
        "visits": cohort[["patient_id", "visit_date", "edss"]],
        "patients": ids.assign(sex=first["sex"], birth_date=1960 + first.index % 20, onset_date=start - 900 * day),
        "relapses": relapsed[["patient_id"]].assign(relapse_date=relapsed["visit_date"]),
        "treatments": ids.assign(dmt="natalizumab", start_date=start + 200 * day, stop_date=start + 642 * day)[::2],
    }


def load(connection):
    def insert(table, *columns):
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in zip(*np.broadcast_arrays(*(np.array(each, object) for each in columns)), strict=True):
                copy.write_row(row)

    visits, patients, relapses, treatments = registry().values()
    connection.execute(SCHEMA)
    insert(
        "person",
        patients["patient_id"],
        patients["sex"].map({"F": 8532, "M": 8507}),
        patients["birth_date"],
        None,
        None,
    )
    for table, rows in [("measurement", visits[::2]), ("observation", visits[1::2])]:
        insert(table, rows["patient_id"], 1, rows["visit_date"], rows["edss"])
    insert("measurement", visits["patient_id"], 5, visits["visit_date"], 80)
    insert("condition_occurrence", patients["patient_id"], 2, patients["onset_date"])
    for later in (0, 3):
        insert("condition_occurrence", relapses["patient_id"], 3, relapses["relapse_date"] + pd.Timedelta(days=later))
    for drug in (4, 5):
        last_dose = treatments["stop_date"] - pd.Timedelta(days=42)
        insert("drug_era", treatments["patient_id"], drug, treatments["start_date"], last_dose)


@pytest.fixture(scope="module")
def server():
    """The URL, for an account that is allowed to write."""
    programs, port = Path(INITDB).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run([programs / program, "-D", "data", *arguments], cwd=folder, user=user, check=True)

        Path(folder, "password").write_text(PASSWORD)
        run(
            "initdb",
            "-U",
            "reader",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
        )
        run("pg_ctl", "start", "-w", "-t", "300", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        try:
            url = f"postgresql://reader@127.0.0.1:{port}/postgres"
            with psycopg.connect(url, password=PASSWORD) as connection:
                load(connection)
            yield f"{url}?options=-csearch_path=cdm"
        finally:
            run("pg_ctl", "stop", "-w", "-m", "immediate")


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    return server


def test_the_omop_mapping_gives_the_windows_of_the_same_cohort_in_plain_tables(url):
    found, expected = (
        read_windows(MS, Database(url), load_mapping(OMOP)),
        read_windows(MS, Frames(registry()), Mapping()),
    )
    assert len(found.samples) > 100 and found.samples.keys.equals(expected.samples.keys)
    assert np.array_equal(found.samples.rows, expected.samples.rows)
    assert np.array_equal(found.samples.label, expected.samples.label)


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM person RETURNING *",
        "WITH gone AS (DELETE FROM person RETURNING *) SELECT * FROM gone",
        "SELECT 1; COMMIT; DELETE FROM person",
        "SELECT 1) first; COMMIT; DELETE FROM person; COMMIT; SELECT * FROM (SELECT 1",
        "SELECT nextval('counter')",
    ],
)
def test_a_query_can_change_nothing(url, query):
    with pytest.raises(FedwardError, match=r"query 'visits': .*(syntax|top level|multiple commands|read-only)"):
        read_windows(MS, Database(url), Mapping(query=query))
    with psycopg.connect(url.replace("path=", "path%3D"), password=PASSWORD) as connection:
        assert connection.execute("SELECT count(*) FROM person").fetchone() == (40,)


def test_a_password_is_taken_from_the_environment_alone_and_never_shown(url, monkeypatch):
    for written in (url.replace("reader@", "reader:typed-out@"), f"{url}&password=typed-out"):
        error = CliRunner().invoke(app, ["check", "ms", "--data", written, "--mapping", str(OMOP)]).exception
        assert PASSWORD_VARIABLE in str(error) and "typed-out" not in str(error)
    monkeypatch.setenv(PASSWORD_VARIABLE, "mistyped")
    with pytest.raises(FedwardError, match=f"authentication failed.*{PASSWORD_VARIABLE}") as refused:
        read_windows(MS, Database(url), load_mapping(OMOP))
    assert "mistyped" not in str(refused.value)


def test_a_site_joins_trains_and_predicts_from_its_database_and_stores_no_password(url, tmp_path):
    network = Network.ms(tmp_path, sites=2, patients=40, overrides=["model.deep_weight=0"])
    network.shards["site-01"] = Database(url), load_mapping(OMOP)
    network.sites["site-01"] = site = type(network.sites["site-01"]).create(tmp_path / "hospital", "site-01")
    network.enrol(network.study)
    assert site.approval("ms").data == Database(url)
    model = api.load_model(network.train())
    pd.testing.assert_frame_equal(api.predict(model, url, mapping=OMOP).risks, api.predict(model, registry()).risks)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
