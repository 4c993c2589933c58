"""Notes: a pretrained sentence encoder, or TF-IDF weighted word vectors; quality from known words and length."""

import json
import re
import shutil
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from safetensors.numpy import load_file, save

from fedward.errors import FedwardError
from fedward.inputs import word_vectors
from fedward.inputs.backbones import CONFIG, TOKENIZER, WEIGHTS, fetch, load_weights, save_weights
from fedward.inputs.embedded import Backbone, EmbeddedModality, EmbeddedReader, Encode
from fedward.inputs.reader import Unusable
from fedward.inputs.reference import unit

if TYPE_CHECKING:
    import torch
    from tokenizers import Tokenizer

MAX_NOTE_CHARACTERS = 100_000
MAX_SENTENCES = 200
_VECTORS = "vectors.safetensors"
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|\n")
_WORD = re.compile(r"[^\W\d_]+")
_TOKENS_A_BATCH = 1024
# Even clean clinical text has terms that a general vocabulary lacks.
_KNOWN_IN_CLEAN_TEXT = 0.7


class TextModality(EmbeddedModality):
    kind: Literal["text"] = "text"
    # `word_vectors` are weighted by TF-IDF. `tfidf` and `plain_vectors` are each half of that alone.
    encoder: Literal["sentence", "word_vectors", "tfidf", "plain_vectors"] = "word_vectors"
    backbone: str = "sentence-transformers/all-MiniLM-L6-v2"
    # A word2vec file, most frequent words first. Without one, word vectors are derived from the backbone.
    vectors: str | None = None
    # How much is read: of a note with word vectors, of each sentence with the sentence encoder.
    max_tokens: int = Field(200, ge=8, le=512)
    # A note with fewer words has lower quality.
    full_words: int = Field(25, ge=1)
    # For word vectors. `forward` knows only a negation that comes before its words, and no relatives.
    negation: Literal["context", "forward"] = "context"

    def columns(self) -> list[str]:
        return ["text"]

    @model_validator(mode="before")
    @classmethod
    def _usual_dimensions(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {"dimensions": 384 if given.get("encoder") == "sentence" else 300} | given

    @model_validator(mode="after")
    def _vectors_are_used(self) -> Self:
        if self.vectors and self.encoder == "sentence":
            raise ValueError("vectors needs encoder: word_vectors, plain_vectors or tfidf")
        return self


class TextBackbone(Backbone[TextModality]):
    batch = 256
    suffixes = (".txt",)

    def files(self) -> tuple[str, ...]:
        return (TOKENIZER, CONFIG, WEIGHTS) if self.spec.encoder == "sentence" else (TOKENIZER, _VECTORS)

    def fetch(self) -> None:
        from tokenizers import Tokenizer

        if self.spec.vectors:
            tokenizer, table = word_vectors.from_word2vec(Path(self.spec.vectors))
        else:
            config = fetch(self.spec.backbone, CONFIG)
            model = self._model(config, fetch(self.spec.backbone, WEIGHTS))
            tokenizer = Tokenizer.from_file(str(fetch(self.spec.backbone, TOKENIZER)))
            tokenizer.no_padding()
            tokenizer.no_truncation()
            if self.spec.encoder == "sentence":
                shutil.copyfile(config, self.path(CONFIG))
                save_weights(model, self.path(WEIGHTS))
                tokenizer.save(str(self.path(TOKENIZER)), pretty=False)
                return
            table = word_vectors.from_encoder(tokenizer, lambda ids: _embed(model, ids), self.spec.dimensions)
        tokenizer.save(str(self.path(TOKENIZER)), pretty=False)
        self.path(_VECTORS).write_bytes(save(table))

    def prepare(self, content: bytes) -> str:
        note = content.decode(errors="replace")
        if len(note) > MAX_NOTE_CHARACTERS:
            raise Unusable(f"the note is above the limit of {MAX_NOTE_CHARACTERS:,} characters")
        if not any(map(str.isalnum, note)):
            raise Unusable("the note is empty")
        return unicodedata.normalize("NFKC", note).replace("\r", "\n")

    def blank(self) -> str:
        return "note"

    def load(self) -> Encode:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.path(TOKENIZER)))
        limit = self.spec.max_tokens
        if self.spec.encoder == "sentence":
            from fedward.training.device import backbone_device

            model = self._model(self.path(CONFIG), self.path(WEIGHTS)).to(backbone_device())
            tokenizer.enable_truncation(limit)
        else:
            table = load_file(self.path(_VECTORS))
            if self.spec.encoder == "plain_vectors":
                table["idf"] = table["idf"] > 0
            elif self.spec.encoder == "tfidf":  # each token counts in one column, which it shares with rarer ones
                width = self.spec.dimensions
                table["vectors"] = np.eye(width, dtype=np.float16)[np.arange(len(table["idf"])) % width]

        def encode(notes: list[str]) -> np.ndarray:
            if self.spec.encoder == "sentence":
                vectors = _mean_of_sentences(notes, tokenizer, model)
            else:
                cleaned = (word_vectors.clean(note, self.spec.negation) for note in notes)
                vectors = np.stack([word_vectors.embed(words, tokenizer, table, limit) for words in cleaned])
            return np.hstack([vectors, [self._quality(note, tokenizer) for note in notes]])

        return encode

    def _quality(self, note: str, tokenizer: "Tokenizer") -> tuple[float, float]:
        """How much of the note is in words of the vocabulary, and how long it is."""
        words = _WORD.findall(note.lower())
        pieces = tokenizer.encode_batch(words, add_special_tokens=False)
        unknown = getattr(tokenizer.model, "unk_token", None)
        known = [word for word, got in zip(words, pieces, strict=True) if len(got) == 1 and got.tokens != [unknown]]
        share = sum(map(len, known)) / max(sum(map(len, words)), 1)
        return min(share / _KNOWN_IN_CLEAN_TEXT, 1), min(len(words) / self.spec.full_words, 1)

    def _model(self, config: Path, weights: Path) -> "torch.nn.Module":
        from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

        settings = json.loads(config.read_bytes())
        if settings.get("model_type") not in CONFIG_MAPPING:
            raise FedwardError(f"modalities.{self.name}: '{self.spec.backbone}' is not a model that transformers has.")
        # Named here, since a config file could name an attention kernel that would be downloaded.
        model = AutoModel.from_config(
            AutoConfig.for_model(**settings), trust_remote_code=False, attn_implementation="eager", dtype="float32"
        )
        load_weights(model, weights)
        return model


class TextReader(EmbeddedReader):
    backbone = TextBackbone

    def parse(self) -> None:
        self.notes = self.table.text("text").tolist()

    def content(self, row: int) -> bytes:
        return self.notes[row].encode()

    def excerpt(self, row: int) -> bytes:
        return " ".join(self.notes[row].split()).encode()


SETTINGS, READER = TextModality, TextReader


def _mean_of_sentences(notes: list[str], tokenizer: "Tokenizer", model: "torch.nn.Module") -> np.ndarray:
    """Sentences are encoded apart, so a negation stays with its finding and a long note is read to its end."""
    parts = [[part.strip() for part in _SENTENCE_END.split(note) if part.strip()][:MAX_SENTENCES] for note in notes]
    sentences = list(dict.fromkeys(sentence for note in parts for sentence in note))
    vectors = unit(_embed(model, [found.ids for found in tokenizer.encode_batch(sentences)]))
    vector = dict(zip(sentences, vectors, strict=True))
    return np.stack([np.mean([vector[sentence] for sentence in note], axis=0) for note in parts])


def _embed(model: "torch.nn.Module", sequences: list[list[int]]) -> np.ndarray:
    """The mean output over each sequence's tokens. A batch holds one length, so nothing is padded."""
    import torch

    lengths = np.array([len(ids) for ids in sequences])
    order, vectors = [], []
    with torch.inference_mode():
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            order.append(alike)
            for batch in torch.tensor([sequences[at] for at in alike]).split(max(_TOKENS_A_BATCH // int(length), 1)):
                output = model(input_ids=batch.to(next(model.parameters()).device))
                vectors.append(output.last_hidden_state.mean(dim=1).cpu().numpy())
    return np.concatenate(vectors)[np.argsort(np.concatenate(order))]
