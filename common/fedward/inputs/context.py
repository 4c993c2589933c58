"""Which words of an English note are negated, and which are about a relative.

Cues set a scope that runs forward or back within a clause, as in ConText (Harkema et al., J Biomed Inform, 2009).
A model is trained on what these rules give, so other rules need another value of a text modality's `negation`.
"""

import re
from typing import NamedTuple


class Word(NamedTuple):
    text: str
    negated: bool = False
    of_relative: bool = False


_KIN = (
    "(?:(?:maternal|paternal|twin|older|younger) )?"
    "(?:(?:grand)?(?:mother|father|parent|son|daughter)s?|grandma|grandpa|mum|mom|dad|"
    "(?:brother|sister|sibling|aunt|uncle|cousin|niece|nephew|relative(?! afferent)|family member)s?|wife|husband)"
)
_WHOSE = "(?:(?:a|an|the|his|her|their|my|both|one|two|patient's) ){0,3}"
_BE = "(?:(?:is|was|has|had|been|now|also|therefore|effectively|definitely) ){0,4}"
_SEEN = "seen|found|present|detected|noted|observed|identified|evident|visible|confirmed|reported|elicited|suspected"
_EITHER_WAY = f"(?:ruled out|excluded|absent|denied|(?:could |can)?not (?:been |be )?(?:{_SEEN}))"
_WHEN_OR_HOW = r"on|in|by|at|and|but|or|as|after|with|from|since|for|so|then|today|now|last|this|again|both|\w+ly"
# Before another word some cues look forward, as in "we ruled out glaucoma", unless that word adds only when or how.
_GONE = (
    rf"(?:{_EITHER_WAY}(?! (?!(?:{_WHEN_OR_HOW})\b)[a-z])|(?:is|was|been) {_EITHER_WAY}|"
    "(?:negative|neg)(?! for)|unlikely|resolved|no longer present)"
)
# The first kind that fits at a place is taken.
_CUES = {
    # These look like cues, and are not.
    "plain": (
        r"\b(?:(?:can ?not|not|n't)(?: (?:be|been|yet|entirely|completely|fully))* (?:ruled? out|excluded?)|"
        r"(?:to|must|should) be (?:ruled out|excluded)|not only|gram[ -]negative|false[ -]negatives?|"
        r"(?:no|without) (?:(?:significant|interval|further) )*(?:change|improvement|increase|doubt)|"
        rf"(?:with|by|per|to|from|told) {_WHOSE}{_KIN}(?! (?:who|has|had|having|with))|(?:mother|father) of|"
        rf"{_KIN} (?:says|said|reports|reported|states|stated|noticed|notes|thinks|brought|called))\b"
    ),
    # The answer on a form, as in "glaucoma: no".
    "answer": (
        r"(?::\s*|[=?\t]|\s[-\u2013\u2014]|[-(]) *(?:no|none|nil|never|false|n)\b\)?(?= *(?:[.,;|/\n]|\w+:|$))|"
        r"\(-\)|(?<!\w)-ve\b(?! for)|-free\b|(?<=\w) (?:no|none|nil)(?= *(?:[.,;\n]|$))"
    ),
    "after_list": rf"\b(?:are|were|have been|all|both) (?:(?:all|both) )?{_GONE}\b",
    "after": rf"(?:[:=?] *)?\b{_BE}{_GONE}\b",
    "before": (
        r"\b(?:no|not|never|none|nor|neither|nil|without|cannot|denies|denying|deny|denied|(?:negative|neg) for|"
        r"free (?:of|from)|absence of|(?:rules|ruled) out|excludes|excluded|absent|fails? to|failed to)\b|"
        r"n't\b|\bw/o\b|-ve for\b"
    ),
    "relative_after": (
        rf"(?:\bin |[(:] *|\s- ){_WHOSE}(?:{_KIN}|family)\b(?= *(?:[).,;\n]|and\b|or\b|at\b|aged?\b|$))"
    ),
    "relative": rf"\b(?:{_KIN}|fam(?:ily)? (?:history|hx)|fhx?|foh)\b|\bf/h\b",
    "patient": r"\b(?:patient|pt|he|she|pmhx?|poh|(?:medical|personal|ocular|own) history)\b(?!'s)",
    "colon": r":\s*",
    "end": r"[.;!?\n]|\b(?:but|however|although|though|except|whereas|apart from|aside from|other than)\b",
    # A new statement begins, about the same person.
    "turn": (
        r"(?:,|\band\b) *(?=(?:has|had|is|was|reports|complains|shows|with|only|now|on|known|likely|positive)\b)|"
        r"\b(?:yes|positive|confirmed|due to|because|secondary to|which)\b|\bpresent\b(?= *(?:,|and\b))"
    ),
    "comma": ",",
    "word": r"[^\W_]+?(?=n't\b)|[^\W_]+(?:\.\d+)?",
}
_PATTERN = re.compile("|".join(f"(?P<{kind}>{cue})" for kind, cue in _CUES.items()))
_WORD = re.compile(r"[^\W_]+(?:\.\d+)?")
# Every negation is read as this one word, so "glaucoma ruled out" is "no glaucoma".
_NO = Word("no")


def read(note: str) -> list[Word]:
    words: list[Word] = []
    negated = of_relative = False
    # Where in `words` the statement began, and its last item of a list.
    statement = item = 0
    for cue in _PATTERN.finditer(re.sub(" +", " ", note.lower().replace("\u2019", "'"))):
        kind, own = cue.lastgroup, _WORD.findall(cue[0])
        if kind == "after" and len(words) == item:  # with nothing before it, as in "absent reflex"
            kind = "before"
        if kind in ("answer", "after", "after_list"):
            start = statement if kind == "after_list" else item
            words[start:] = [_NO, *(word._replace(negated=True) for word in words[start:] if word != _NO)]
        elif kind == "before":
            words.append(_NO)
            negated = True
        elif kind == "relative_after":
            words[item:] = [word if word == _NO else word._replace(of_relative=True) for word in words[item:]]
            words += map(Word, own)
        elif kind in ("relative", "patient"):
            words += [Word(text, negated) for text in own]
            of_relative = kind == "relative"
        else:
            words += [Word(text, negated and kind not in ("end", "turn"), of_relative) for text in own]
        if kind in ("answer", "after", "after_list", "end", "turn"):
            negated, of_relative, statement = False, of_relative and kind != "end", len(words)
        if kind in ("comma", "colon", "relative_after") or statement == len(words):
            item = len(words)
    return words
