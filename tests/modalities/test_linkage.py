"""Sites that share no id link their patients by who they are."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedward.crypto.alignment import BlindList
from fedward.errors import FedwardError
from fedward.inputs.check import check_data
from fedward.inputs.identities import Identities, match_keys, normalised
from fedward.inputs.linkage import ids_in
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward_client.storage.patient_files import read_list
from fedward_deploy import api
from fedward_server.audit import AuditLog
from fedward_server.checkpoint import Checkpoint
from fedward_server.federation import Federation
from fedward_server.tasks.vertical import screen
from harness import TABLES, DirectGrid, Network, table_data
from operators import join, site, spent, train_until

MATCH_ON = "alignment.match_on=[[surname, birth_date], [given_name, birth_date, postcode]]"
HEADER = "patient_id,surname,given_name,birth_date,postcode"


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.yaml").write_text(TABLES)
    return load_study(str(tmp_path / "study.yaml"), [MATCH_ON])


@pytest.mark.parametrize(
    "spellings",
    [
        ["M\xfcller", "MUELLER", "Mu\u0308ller ", "Muller"],
        ["O'Brien-Lee", "o\u2019brien lee", "OBRIENLEE"],
        ["S\xf8rensen", "Soerensen"],
        ["0800", "800", "800.0"],
        ["sw1a 1aa", "SW1A1AA"],
        ["", "Unknown", "-", "00000", "999-99-9999"],
    ],
)
def test_one_value_has_one_form(spellings):
    assert len({*map(normalised, spellings)}) == 1


def test_different_values_stay_apart():
    values = ["\u674e", "\u9ece", "\u0930\u093e\u092e", "\u0930\u092e\u093e", "AE12", "A12", "Li", "Lee", "Nan", ""]
    assert len({*map(normalised, values)}) == len(values)


def test_keys_are_tried_in_turn_and_one_that_two_people_share_matches_neither(study, tmp_path):
    people = {
        "labels": [
            "spelt,M\xfcller,Ann,1950-03-04,1",
            "married,Old,Bea,1951-01-01,2",
            "twin-1,Twin,Cy,1952-01-01,3",
            "twin-2,Twin,Di,1952-01-01,3",
            "alone,Pair,Ed,1953-01-01,4",
            "first,First,Flo,1954-01-01,5",
            "second,Second,Guy,1954-01-01,6",
            "blank,,,,",
            "no-such-day,Day,Hal,1955-02-31,7",
        ],
        "left": [
            "1,MUELLER,Anne,04.03.1950,9",
            "2,New,Bea,01.01.1951,2",
            "3,Twin,Di,01.01.1952,3",
            "4,Pair,Edd,01.01.1953,4",
            "5,Pair,Eve,01.01.1953,4",
            "6,First,Guy,01.01.1954,6",
            "7,Other,Flo,01.01.1954,5",
            "8,,,,",
            "9,Day,Hal,31.02.1955,7",
        ],
    }
    for part, rows in people.items():
        (tmp_path / f"{part}.csv").write_text("\n".join([HEADER, *rows]), "utf-8")
    mapping = Mapping(tables={"left": Mapping(date_order="dmy")})
    expected = {"spelt": "1", "married": "2", "twin-2": "3", "first": "6"}
    assert ids_in(study, "left", tmp_path, mapping) == expected

    rows = [Identities(study, tmp_path, mapping).of(part) for part in people]
    mine, theirs = (BlindList.of(own["patient_id"].tolist(), 12, match_keys(study.alignment, own)) for own in rows)
    assert {id_: theirs.ids[at] for id_, at in mine.shared(theirs.answer(mine.offer())).items()} == expected

    (tmp_path / "left.csv").write_text(f"{HEADER}\n1,Muller,Ann,04/03/1950,1")
    with pytest.raises(FedwardError, match="date_order"):
        ids_in(study, "left", tmp_path, Mapping())
    (tmp_path / "left.csv").write_text("\n".join([HEADER, *(f"{n},Muller,Ann,1832{n},1" for n in range(3))]))
    with pytest.raises(FedwardError, match="many that are no date"):  # a spreadsheet's day numbers
        ids_in(study, "left", tmp_path, Mapping())


KEYS = st.lists(st.lists(st.sampled_from("abcd"), unique=True), min_size=2, max_size=2)


@given(KEYS)
@settings(max_examples=15, deadline=None, derandomize=True)
def test_an_offer_shows_neither_how_many_have_a_key_nor_that_two_keys_are_equal(keys):
    keys = [dict(zip(holders, "wxyz", strict=False)) for holders in keys]
    blinded = BlindList.of(list("abcd"), 5, keys)
    offer = blinded.offer()
    assert offer == blinded.offer() and len({offer[at : at + 32] for at in range(0, len(offer), 32)}) == 10
    assert "a" not in {*blinded.without({"a"}).keys[0], *blinded.without({"a"}).ids}


def hospitals(root):
    """The harness's tables, with names. `left` gives each patient the id that the others give to the next."""
    path, data = table_data(root, patients=120)
    for part in ("labels", "left"):
        table = pd.read_csv(data / f"{part}.csv")
        number = table["patient_id"].str[-5:].astype(int)
        table["surname"], table["given_name"], table["postcode"] = "Surname" + number.astype(str), "Given", number + 1
        table["birth_date"] = pd.Timestamp("1950-01-01") + pd.to_timedelta(number, "D")
        if part == "left":
            table["patient_id"] = (number + 1).map("patient-{:05}".format)
            table.loc[number % 4 == 0, "surname"] = "Misspelt"
        table.to_csv(data / f"{part}.csv", index=False)
    return path, data


def test_a_study_without_shared_ids_trains_screens_and_forgets_who_withdraws(tmp_path):
    path, data = hospitals(tmp_path)
    network = Network(tmp_path, str(path), data, overrides=[MATCH_ON, "alignment.max_patients=120"])
    labels, left = (pd.read_csv(data / f"{part}.csv") for part in ("labels", "left"))
    terms = " ".join(join(network, "site-01").split())
    assert "Blinded match keys (surname + birth_date; " in terms and "patients.csv: patient_id, surname" in terms

    train_until(network, "train", 2)
    (shared,) = map(pd.read_parquet, tmp_path.glob("site-03/work/**/shared.parquet"))
    both = set(labels["patient_id"]) & set((left["postcode"] - 1).map("patient-{:05}".format))
    assert set(shared.query("block == 'left'")["patient_id"]) == both

    # Each withdraws a patient by its own id. At the other site that id is someone else's.
    here, there = shared.query("site == 'site-01'")["patient_id"].sort_values().iloc[[0, 5]]
    (kept,) = tmp_path.glob("site-01/work/**/left.list")
    site(network, "site-03", "exclude", here)
    site(network, "site-01", "exclude", gone := f"patient-{int(there[-5:]) + 1:05}")
    assert gone not in kept.read_text() and len(read_list(kept).keys[0]) > 30
    results = network.train()
    assert 0 < spent(network, "site-01") <= 3

    newcomer = left[~(left["postcode"] - 1).map("patient-{:05}".format).isin(labels["patient_id"])].iloc[:1]
    queue = [labels[["patient_id", "eye", *HEADER.split(",")[1:]]], newcomer.assign(patient_id="new")]
    queue.append(pd.DataFrame({"patient_id": ["nameless"], "eye": "OD"}))
    pd.concat(queue).to_csv(tmp_path / "queue.csv", index=False)
    queued = site(network, "site-03", "queue", tmp_path / "queue.csv")
    assert "1 patient(s) of the queue cannot be linked ('nameless')" in queued
    state = Checkpoint.load(results)
    federation = Federation(grid := DirectGrid(network), network.charter, state.id, AuditLog(network.server.path))
    screen(federation, state.sites, state.members, "a-screening", None)
    screened = pd.read_csv(network.sites["site-03"].results("tables", state.id) / "screenings/a-screening.csv")
    with_left = set(screened.loc[screened["modalities"].str.contains("left"), "patient_id"])
    assert with_left == both - {here, there} | {"new"}
    traffic = b"".join(request + reply for _, request, reply in grid.traffic).lower()
    assert b"surname1" not in traffic and b"patient-0" not in traffic

    model = api.load_model(results)
    table_data(plain := tmp_path / "plain", patients=120)
    linked, by_id = (api.predict(model, folder).risks for folder in (data, plain / "data"))
    assert linked[["patient_id", "modalities"]].equals(by_id[["patient_id", "modalities"]])
    assert np.allclose(linked["risk"], by_id["risk"])


def test_a_site_must_have_the_columns_and_one_set_of_ids(study, tmp_path):
    _, data = hospitals(tmp_path)
    with pytest.raises(FedwardError, match="links patients by surname, birth_date, given_name, postcode"):
        check_data(study, data, Mapping(), parts=["right"])
    with pytest.raises(FedwardError, match="other ids"):
        check_data(study, data, Mapping(), parts=["labels", "left"])
    assert "left: patients linked to the labels" in str(check_data(study, data, Mapping()))

    linked = ids_in(study, "left", data, Mapping())
    left = pd.read_csv(data / "left.csv")
    left[HEADER.split(",")].to_csv(data / "patients.csv", index=False)
    left.drop(columns=HEADER.split(",")[1:]).to_csv(data / "left.csv", index=False)
    assert linked and ids_in(study, "left", data, Mapping()) == linked


def test_later_rows_cannot_change_how_a_date_of_birth_is_read(study, tmp_path):
    (tmp_path / "labels.csv").write_text("patient_id,eye,label\nA,OD,1\nB,OD,0\n")
    rows = f"{HEADER}\nA,Ames,Al,03/04/1950,1\nB,Bell,Bo,25/04/1960,2\n"
    (tmp_path / "patients.csv").write_text(rows)
    mapping = check_data(study, tmp_path, Mapping(), parts=["labels"], quick=True).mapping
    (tmp_path / "patients.csv").write_text(rows + "C,Cole,Cy,04/25/1970,3\nC,Cole,Cy,04/26/1970,3\n")
    assert list(Identities(study, tmp_path, mapping).of("labels")["birth_date"][:2]) == ["1950-04-03", "1960-04-25"]
