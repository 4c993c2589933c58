"""Negations and relatives in notes. The sentences are made up and model-labelled."""

import json

import pytest

from fedward.files import parse_record
from fedward.inputs.word_vectors import clean

OWN, NEGATED, RELATIVE, NO_RELATIVE = (False, False), (True, False), (False, True), (True, True)
CASES = {
    OWN: [
        *["Glaucoma", "No pain but glaucoma", "Glaucoma is not ruled out", "Glaucoma cannot be excluded"],
        *["No change in glaucoma", "Diabetes: no, glaucoma: yes", "Diabetes: no\r\nGlaucoma: yes", "Rule out glaucoma"],
        *["Glaucoma, cataract ruled out", "Glaucoma confirmed and cataract excluded", "Denies pain, has glaucoma"],
        *["Came with her mother for glaucoma", "Mother had diabetes. Glaucoma", "Glaucoma: no pain"],
        *["Glaucoma, no family history", "Glaucoma with absent reflex", "Glaucoma and no pain", "Glaucoma not treated"],
    ],
    NEGATED: [
        *["No sign of glaucoma", "Glaucoma has been ruled out", "GLAUCOMA: NO", "Glaucoma? No.", "Glaucoma - none"],
        *["Glaucoma\tno", "Glaucoma (-)", "Glaucoma: negative", "Glaucoma: not present", "Doesn\u2019t have glaucoma"],
        *["Glaucoma, cataract and uveitis were excluded", "We ruled out glaucoma", "Denies: pain, glaucoma"],
        "He has not noted glaucoma",
        *["Glaucoma could not be found", "Glaucoma:\nno", "Mother has diabetes; patient denies glaucoma"],
    ],
    RELATIVE: ["Her father had glaucoma", "Family history:\nglaucoma", "Glaucoma in both parents", "Glaucoma (sister)"],
    NO_RELATIVE: ["No family history of glaucoma", "Mother has no glaucoma", "Family history of glaucoma: no"],
}


@pytest.mark.parametrize(("note", "context"), [(note, context) for context, notes in CASES.items() for note in notes])
def test_a_finding_has_its_context(note, context):
    assert [word[1:] for word in clean(note, "context") if word.text == "glaucoma"] == [context]


@pytest.mark.parametrize(("kind", "version"), [("model", 1), ("model", 2), ("charter", 2)])
def test_a_released_study_reads_notes_as_it_was_trained_to(kind, version):
    study = {"kind": "vertical", "fusion": {}, "modalities": {"notes": {"kind": "text"}}}
    stored = json.dumps({"format": f"fedward-{kind}", "version": version, "study": study})
    negation = parse_record(kind, stored, "file")["study"]["modalities"]["notes"]["negation"]
    assert [(word.text, word.negated) for word in clean("No notch in the rim. Mother denies pain: no", negation)] == [
        *[("no", False), ("notch", True), ("rim", True)],
        *[("mother", False), ("no", False), ("pain", True), ("no", False)],
    ]
