"""How often a finding's context is read rightly: python benchmarks/negation.py

The sentences are made up and model-labelled, by the author of fedward's rules, which favours those rules.
medspaCy and negspacy are compared if they are installed.
"""

import re
from contextlib import suppress

from fedward.inputs.word_vectors import clean

OWN, NEGATED, RELATIVE = "own", "negated", "relative"
# The finding is in brackets.
SENTENCES = {
    OWN: """
        Known [glaucoma], on latanoprost. | No pain but [haloes] at night. | [Glaucoma] cannot be ruled out.
        No change in the [scotoma]. | Cataract excluded, [uveitis] confirmed. | Seen with her daughter for [glaucoma].
        Diabetes: no, [asthma]: yes | Mother reports that he has [headaches]. | Denies pain, has [floaters].
        [Haemorrhage] at the disc, notch not seen. | FH: diabetes. [Glaucoma] since 2019. | [Cupping] is not new.
        Relative afferent pupillary [defect] on the left. | Father had cataract, and she has [glaucoma].
        Referred to rule out [glaucoma]. | Not using drops because of [stinging]. | [Drusen] present, no fluid.
        No allergies, [hypertension] for ten years. | Gram-negative [keratitis]. | Lives with son, [dementia].
        Smoker: no [Diabetes]: yes | [Myopia] without astigmatism. | Did not attend because of [stroke].
        No family history, raised [pressure] in both eyes. | [Melanoma] has not been excluded.
    """,
    NEGATED: """
        No evidence of [glaucoma]. | [Uveitis] was ruled out. | [Diabetes]: no | [Haemorrhage] not seen.
        Denies pain, redness or [discharge]. | [Notching] absent. | [Asthma] - no | [Papilloedema] has been excluded.
        She doesn't have [diabetes]. | [Flashes], floaters and diplopia are denied. | [RAPD] negative
        Negative for [syphilis]. | [Smoker]? No. | Free of [pain] since surgery. | [Glaucoma] is unlikely.
        [Oedema]: none | Never had [seizures]. | [HIV] -ve | The scan failed to show a [tumour].
        [Neovascularisation] could not be found. | Fundus: no [exudates]. | [Cataract] = no; glaucoma = yes
        [Detachment] was not identified on ultrasound. | Without [pain] or redness. | Lacks any sign of [infection].
    """,
    RELATIVE: """
        Mother has [glaucoma]. | Family history of [diabetes]. | FHx: [glaucoma], cataract | [Glaucoma] in her father.
        His brother was treated for [melanoma]. | [Glaucoma] (maternal aunt) | Both parents had [cataracts].
        [Diabetes] runs in the family. | Sister went blind from [glaucoma]. | Grandmother with [AMD].
        Father died of a [stroke] at 60. | Has a son with [epilepsy]. | Positive family history for [glaucoma].
        [Keratoconus] affects her twin. | Dad - [glaucoma]
    """,
}


def fedward(negation):
    def read(text, finding):
        word = next(word for word in clean(text, negation) if word.text == finding[0].lower())
        return RELATIVE if word.of_relative else NEGATED if word.negated else OWN

    return read


def with_spacy(component):
    import spacy

    nlp = spacy.blank("en")
    nlp.add_pipe("sentencizer")
    pipe = nlp.create_pipe(component)

    def read(text, finding):
        doc = nlp(text)
        doc.ents = [doc.char_span(*finding.span(), label="FINDING", alignment_mode="expand")]
        marks = pipe(doc).ents[0]._
        if component == "negex":
            return NEGATED if marks.negex else OWN
        return RELATIVE if marks.is_family else NEGATED if marks.is_negated else OWN

    return read


def main():
    readers = {"fedward, context": fedward("context"), "fedward, forward": fedward("forward")}
    with suppress(ImportError):
        import medspacy.context  # noqa: F401

        readers["medspaCy"] = with_spacy("medspacy_context")
    with suppress(ImportError):
        import negspacy.negation  # noqa: F401

        readers["negspacy"] = with_spacy("negex")
    print("| Reader |", " | ".join(SENTENCES), "|")
    for name, read in readers.items():
        cells = []
        for label, block in SENTENCES.items():
            marked = [part.strip() for part in re.split(r"[|\n]", block.strip())]
            plain = [(re.sub(r"[][]", "", part), part.index("["), part.index("]") - 1) for part in marked]
            right = [read(text, re.compile(".+").match(text, start, end)) == label for text, start, end in plain]
            cells.append(f"{sum(right)} of {len(right)}")
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
