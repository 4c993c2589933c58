"""TF-IDF weighted word vectors. Vocabulary, vectors and IDF all come from a public source, never from notes."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedward.errors import FedwardError
from fedward.inputs import context
from fedward.inputs.context import Word
from fedward.inputs.reference import apply_reference, fit_reference, unit

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_VOCABULARY = 200_000
_DOCUMENT_WORDS = 200
_UNKNOWN = "[UNK]"
_NEGATED = "_NEG"
# Short on purpose: the usual lists drop negations, and words such as "thin" and "full".
_STOP_WORDS = {"a", "an", "the", "and", "or", "of", "to", "in", "on", "at", "by", "for", "is", "are", "was", "were"}
_OTHER_NEGATIONS = re.compile(r"\b(?:denies|denied|without|nil|negative for)\b|n['\u2019]t\b")


def clean(note: str, negation: str) -> list[Word]:
    """A note's words, each with its context. Negations are kept."""
    words = context.read(note) if negation == "context" else _negated_forward(note)
    return [word for word in words if word.text not in _STOP_WORDS]


def _negated_forward(note: str) -> list[Word]:
    """A word is negated if it follows a negation in its clause."""
    from nltk.sentiment.util import mark_negation
    from nltk.tokenize import regexp_tokenize

    plain = _OTHER_NEGATIONS.sub(" no ", note.lower()).replace("\n", ".")
    words = mark_negation(regexp_tokenize(plain, r"[^\W_]+(?:\.\d+)?|[.:;!?]"))
    return [Word(word.removesuffix(_NEGATED), word.endswith(_NEGATED)) for word in words if word[0].isalnum()]


def embed(words: list[Word], tokenizer: "Tokenizer", table: dict[str, np.ndarray], limit: int) -> np.ndarray:
    """A negated word counts against its vector, so "no defect" and "defect" point apart.

    A relative's words have their coordinates rotated by one place. That makes them unlike the patient's own, and a
    model can still learn from a family history.
    """
    found = tokenizer.encode([word.text for word in words[:limit]], is_pretokenized=True, add_special_tokens=False)
    ids, owners = np.array(found.ids[:limit], int), [words[at or 0] for at in found.word_ids[:limit]]
    signs = np.array([-1 if word.negated else 1 for word in owners], np.float32)
    vectors, relative = table["vectors"][ids].astype(np.float32), np.array([w.of_relative for w in owners], bool)
    vectors[relative] = np.roll(vectors[relative], 1, axis=1)
    return unit((signs * table["idf"][ids]) @ vectors)


def from_encoder(
    tokenizer: "Tokenizer", encode: Callable[[list[list[int]]], np.ndarray], dimensions: int
) -> dict[str, np.ndarray]:
    """Each token's vector is what a sentence encoder makes of it alone, on the leading principal components."""
    vocabulary = [token for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1])]
    words = np.flatnonzero([token.removeprefix("##").lstrip("\u0120\u2581").isalnum() for token in vocabulary])
    first, *_, last = tokenizer.encode("a").ids
    encoded = encode([[first, int(word), last] for word in words])
    reduced = apply_reference(encoded, fit_reference(encoded, dimensions, 0))
    vectors, idf = np.zeros((len(vocabulary), reduced.shape[1]), np.float16), np.zeros(len(vocabulary), np.float32)
    vectors[words] = reduced
    # A WordPiece vocabulary lists single characters first, and then the rest by frequency.
    ranks = np.cumsum([len(vocabulary[word].removeprefix("##")) > 1 for word in words])
    idf[words] = _idf(np.maximum(ranks, 1))
    return {"vectors": vectors, "idf": idf}


def from_word2vec(path: Path) -> tuple["Tokenizer", dict[str, np.ndarray]]:
    """A file in word2vec's text format, or in its binary format if it is named .bin or .bin.gz."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    if not path.is_file():
        raise FedwardError(f"The word vector file {path} does not exist.")
    try:
        from gensim.models import KeyedVectors
    except ImportError:
        raise FedwardError(f"Reading {path} needs gensim on this machine: pip install gensim") from None
    try:
        read = KeyedVectors.load_word2vec_format(path.resolve(), binary=".bin" in path.suffixes, limit=MAX_VOCABULARY)
    except (ValueError, EOFError, OSError) as error:
        raise FedwardError(f"{path} is not a word2vec file: {error}") from None
    # Of words that differ only in case, the most frequent stands for all.
    vocabulary = {word.lower(): rank for rank, word in reversed(list(enumerate(read.index_to_key, start=1)))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary | {_UNKNOWN: 0}, _UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    vectors = np.pad(unit(read.vectors), [(1, 0), (0, 0)]).astype(np.float16)
    return tokenizer, {"vectors": vectors, "idf": np.pad(_idf(np.arange(1, len(vectors))), (1, 0))}


def _idf(ranks: np.ndarray) -> np.ndarray:
    """Public vocabularies give ranks and no counts, so document frequency is estimated by Zipf's law."""
    frequency = 1 / (ranks * (np.log(ranks.max()) + 1))
    return (1 - np.log(-np.expm1(-_DOCUMENT_WORDS * frequency))).astype(np.float32)
