"""The teacher's network, with heads for entities, parts of speech and both kinds of sentiment, and its batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import nn
from torch.nn.functional import cross_entropy, pad

from mentionflow.training.teacher.examples import NO_ENTITY, SENTIMENT_LABELS, JobSettings, TeacherExample, split_words

type TensorBatch = dict[str, torch.Tensor]
type Offsets = NDArray[np.int64]

NO_SENTIMENT = -100
"""The label that `cross_entropy` ignores."""

_MAX_SUBWORD_COUNT = 512


@dataclass(frozen=True, slots=True)
class Collator:
    """Builds batches. A range is a row of an example's index in the batch, a start subword and an end subword."""

    tokenizer: Tokenizer
    pad_id: int
    settings: JobSettings

    def encode_inputs(self, examples: Sequence[TeacherExample]) -> TensorBatch:
        """Return `input_ids`, `attention_mask`, `word_offsets`, `word_ranges` and `target_ranges`."""
        self.tokenizer.enable_truncation(_MAX_SUBWORD_COUNT)
        encodings = [self.tokenizer.encode(example.text) for example in examples]
        lengths = np.array([len(encoding) for encoding in encodings])
        input_ids = np.full((len(examples), lengths.max()), self.pad_id)
        word_offsets: list[Offsets] = []
        word_ranges: list[Offsets] = []
        target_ranges: list[Offsets] = []
        for index, (example, encoding) in enumerate(zip(examples, encodings, strict=True)):
            input_ids[index, : len(encoding)] = encoding.ids
            subwords = _to_offsets(encoding.offsets[1:-1])
            word_offsets.append(_to_offsets(split_words(example.text)))
            for ranges, offsets in ((word_ranges, word_offsets[-1]), (target_ranges, _to_offsets(example.targets))):
                # Subword 0 is the start-of-text marker.
                ranges.append(np.column_stack([np.full(len(offsets), index), _find_overlaps(offsets, subwords) + 1]))
        return {
            "input_ids": torch.from_numpy(input_ids),
            "attention_mask": torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]),
            "word_offsets": torch.from_numpy(np.concatenate(word_offsets)),
            "word_ranges": torch.from_numpy(np.concatenate(word_ranges)),
            "target_ranges": torch.from_numpy(np.concatenate(target_ranges)),
        }

    def encode_labels(self, examples: Sequence[TeacherExample]) -> TensorBatch:
        """Return the masks `allowed_entity_labels` and `allowed_pos_tags`, `sentiments` and `target_sentiments`."""
        words = [_to_offsets(split_words(example.text)) for example in examples]
        sentiments = [NO_SENTIMENT if example.sentiment is None else example.sentiment for example in examples]
        return {
            "allowed_entity_labels": torch.from_numpy(np.concatenate([*map(self._mask_entities, examples, words)])),
            "allowed_pos_tags": torch.from_numpy(np.concatenate([*map(self._mask_pos_tags, examples, words)])),
            "sentiments": torch.tensor(sentiments),
            "target_sentiments": torch.tensor([label for e in examples for *_, label in e.targets], dtype=torch.long),
        }

    def _mask_entities(self, example: TeacherExample, words: Offsets) -> NDArray[np.bool_]:
        """Columns are O, and then B and I of each type."""
        allowed = np.ones((len(words), 1 + 2 * len(self.settings.entity_types)), bool)
        if example.entities is None:
            return allowed
        # Most corpora leave handles unannotated, so a handle outside every span may be anything.
        is_handle = np.array([example.text[start] == "@" and end - start > 1 for start, end in words], bool)
        allowed[~is_handle] = self._mask_types([NO_ENTITY, *example.unmarked_types]).any(0)
        ranges = _find_overlaps(_to_offsets(example.entities), words)
        for (start_word, end_word), (*_, types) in zip(ranges, example.entities, strict=True):
            allowed[start_word:end_word] = self._mask_types(types)[np.minimum(np.arange(end_word - start_word), 1)]
        return allowed

    def _mask_types(self, types: Sequence[str]) -> NDArray[np.bool_]:
        """Return one row for the first word of a span with one of `types`, and one for its other words."""
        rows = np.zeros((2, 1 + 2 * len(self.settings.entity_types)), bool)
        rows[:, 0] = NO_ENTITY in types
        rows[0, 1::2] = rows[1, 2::2] = [name in types for name in self.settings.entity_types]
        return rows

    def _mask_pos_tags(self, example: TeacherExample, words: Offsets) -> NDArray[np.bool_]:
        allowed = np.ones((len(words), len(self.settings.pos_tags)), bool)
        tokens = example.pos or []
        # A word that overlaps two tokens, as "don" does "do" and "n't", takes the tag of the first.
        ranges = _find_overlaps(_to_offsets(tokens), words)
        for (start_word, end_word), (*_, tags) in zip(ranges[::-1], tokens[::-1], strict=True):
            if any(mask := [tag in tags for tag in self.settings.pos_tags]):
                allowed[start_word:end_word] = mask
        return allowed


def _to_offsets(spans: Sequence[Sequence[Any]]) -> Offsets:
    return np.array([span[:2] for span in spans], np.int64).reshape(-1, 2)


def _find_overlaps(spans: Offsets, units: Offsets) -> Offsets:
    """Return the start and end index of the ordered `units` that share a character with each span."""
    starts = units[:, 1].searchsorted(spans[:, 0], "right")
    return np.column_stack([starts, np.maximum(starts, units[:, 0].searchsorted(spans[:, 1]))])


# Losses are summed within an example, so those with a term for each word get less weight.
_LOSS_WEIGHTS = {"entities": 0.5, "pos": 0.15, "sentiment": 1.0, "targets": 0.7}
# Words between the two probabilities form candidate spans, which keep the teacher's doubt for the student.
_CANDIDATE_PROBABILITY, _ENTITY_PROBABILITY = 0.15, 0.5


class TeacherNetwork(nn.Module):
    """Every head reads the mean of the encoder's states over a word, a span or the whole text."""

    def __init__(self, encoder: Any, settings: JobSettings) -> None:
        super().__init__()
        self.encoder = encoder
        # Most embeddings belong to words that only the unlabelled posts have, and must stay comparable with the rest.
        encoder.get_input_embeddings().requires_grad_(False)
        width = encoder.config.hidden_size
        self.heads = nn.ModuleDict(
            {
                "entities": nn.Linear(width, 1 + 2 * len(settings.entity_types)),
                "pos": nn.Linear(width, len(settings.pos_tags)),
                "sentiment": nn.Linear(width, len(SENTIMENT_LABELS)),
                "targets": nn.Linear(width, len(SENTIMENT_LABELS)),
            }
        )

    def compute_losses(self, batch: TensorBatch) -> dict[str, torch.Tensor]:
        """Return each head's weighted loss per example.

        `batch` holds the inputs, the labels, and `sentiment_offsets` and `target_offsets` to add to the logits.
        """
        sums, texts = self._encode(batch)
        words = _average_ranges(sums, batch["word_ranges"])
        sentiment_logits = self.heads["sentiment"](texts) + batch["sentiment_offsets"]
        target_logits = self.heads["targets"](_average_ranges(sums, batch["target_ranges"])) + batch["target_offsets"]
        losses = {
            "entities": _compute_partial_label_loss(self.heads["entities"](words), batch["allowed_entity_labels"]),
            "pos": _compute_partial_label_loss(self.heads["pos"](words), batch["allowed_pos_tags"]),
            "sentiment": cross_entropy(sentiment_logits, batch["sentiments"], reduction="sum"),
            "targets": cross_entropy(target_logits, batch["target_sentiments"], reduction="sum"),
        }
        return {head: loss * _LOSS_WEIGHTS[head] / len(texts) for head, loss in losses.items()}

    @torch.no_grad()
    def predict(self, batch: TensorBatch) -> TensorBatch:
        """Return flat columns with a row for each text, word, entity or target, and the row counts of each text."""
        sums, texts = self._encode(batch)
        word_ranges, word_offsets = batch["word_ranges"], batch["word_offsets"]
        words = _average_ranges(sums, word_ranges)
        first_words, last_words, probabilities = decode_entities(
            self.heads["entities"](words).softmax(1), word_ranges[:, 0]
        )
        entity_ranges = torch.cat([word_ranges[first_words, :2], word_ranges[last_words, 2:]], 1)
        return {
            "sentiments": self.heads["sentiment"](texts).softmax(1),
            "word_counts": word_ranges[:, 0].bincount(minlength=len(texts)),
            "pos_tags": self.heads["pos"](words).argmax(1),
            "entity_counts": entity_ranges[:, 0].bincount(minlength=len(texts)),
            "entity_offsets": torch.stack([word_offsets[first_words, 0], word_offsets[last_words, 1]], 1),
            "entity_types": probabilities,
            "entity_sentiments": self.heads["targets"](_average_ranges(sums, entity_ranges)).softmax(1),
            "target_counts": batch["target_ranges"][:, 0].bincount(minlength=len(texts)),
            "target_sentiments": self.heads["targets"](_average_ranges(sums, batch["target_ranges"])).softmax(1),
        }

    def _encode(self, batch: TensorBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the prefix sums of the states along each text, and each text's mean state."""
        mask = batch["attention_mask"]
        # bfloat16 is several times slower than float32 on a CPU without instructions for it.
        with torch.autocast("cuda", torch.bfloat16, enabled=mask.is_cuda):
            states = self.encoder(input_ids=batch["input_ids"], attention_mask=mask.long()).last_hidden_state
        sums = pad((states.float() * mask[..., None]).cumsum(1), (0, 0, 1, 0))
        return sums, sums[:, -1] / mask.sum(1, keepdim=True)


def decode_entities(
    probabilities: torch.Tensor, text_indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Group words into entities and candidate spans.

    Args:
        probabilities: For each word, O and then B and I of each type.
        text_indices: The text of each word.

    Returns:
        Each span's first word, its last word, and its mean probability of each type.
    """
    begin, inside = probabilities[:, 1::2], probabilities[:, 2::2]
    entity_probabilities = 1 - probabilities[:, 0]
    levels = (entity_probabilities >= _CANDIDATE_PROBABILITY).long() + (entity_probabilities >= _ENTITY_PROBABILITY)
    is_boundary = begin.sum(1) > inside.sum(1)
    is_boundary[:1] = True
    is_boundary[1:] |= (levels[1:] != levels[:-1]) | (text_indices[1:] != text_indices[:-1])
    first_words = (is_boundary & (levels > 0)).nonzero()[:, 0]
    last_words = (is_boundary.roll(-1) & (levels > 0)).nonzero()[:, 0]
    sums = pad((begin + inside).double().cumsum(0), (0, 0, 1, 0))[None]
    ranges = torch.stack([torch.zeros_like(first_words), first_words, last_words + 1], 1)
    return first_words, last_words, _average_ranges(sums, ranges).float()


def _average_ranges(prefix_sums: torch.Tensor, ranges: torch.Tensor) -> torch.Tensor:
    rows, starts, ends = ranges.unbind(1)
    return (prefix_sums[rows, ends] - prefix_sums[rows, starts]) / (ends - starts).clamp(min=1)[:, None]


def _compute_partial_label_loss(logits: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """Sum the negative log of the probability that each word has one of its allowed labels."""
    return (logits.logsumexp(1) - logits.masked_fill(~allowed, -torch.inf).logsumexp(1)).sum()
