"""A Hugging Face token classification model as a tagger. Requires the `torch` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification, AutoTokenizer
from transformers.utils import logging

from mentionflow.errors import ModelError
from mentionflow.ml.decoding import ScoreArray
from mentionflow.ml.labels import OUTSIDE_LABEL, build_bio_labels
from mentionflow.text.vocabulary import Indices, Segments, Word

_MAX_SUBWORDS_PER_WORD = 12
_MAX_WINDOW_LENGTH = 510
_BATCH_SUBWORD_COUNT = 1024
# A type's B- label has the index 2 * type_index + 1, and its I- label 2 * type_index + 2.
_BEGIN, _INSIDE = 1, 2
_LABEL_OFFSET_BY_PREFIX = dict.fromkeys("BSU", _BEGIN) | dict.fromkeys("IEL", _INSIDE)


def get_best_device() -> torch.device:
    """Return the available accelerator, or the CPU if there is none."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def autocast_bfloat16() -> Any:
    """Return a context that computes in bfloat16 if the hardware supports it.

    That nearly doubles the speed, but is too imprecise for serving.
    """
    device_type = get_best_device().type
    has_cpu_support = device_type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    is_supported = has_cpu_support or (device_type == "cuda" and torch.cuda.is_bf16_supported())
    return torch.autocast(device_type, torch.bfloat16, enabled=is_supported)


@contextmanager
def translate_loading_errors(model_name: str) -> Iterator[None]:
    """Wrap the loading of a Hugging Face model. This also disables the library's progress bars and warnings.

    Raises:
        ModelError: The block raised `OSError` or `ValueError`.
    """
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the model {model_name}: {error}") from error


class SubwordWindow(NamedTuple):
    """One input sequence of a transformer.

    Attributes:
        subword_ids: The input ids, including special tokens.
        word_starts: The index in `subword_ids` of each word's first subword.
    """

    subword_ids: list[int]
    word_starts: list[int]


class SubwordEncoder:
    """Aligns words with a transformer's subwords, for training and inference.

    Args:
        model_name: A Hugging Face model id or a local directory.
    """

    def __init__(self, model_name: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
        # Encoding a sample shows which special tokens the model expects before and after its input.
        sample = self.tokenizer("a", return_special_tokens_mask=True)
        text_indices = [index for index, is_special in enumerate(sample["special_tokens_mask"]) if not is_special]
        self._prefix_ids = sample["input_ids"][: text_indices[0]]
        self._suffix_ids = sample["input_ids"][text_indices[-1] + 1 :]
        self._max_length = min(self.tokenizer.model_max_length, _MAX_WINDOW_LENGTH) - len(self._suffix_ids)

    def iter_windows(self, words: Sequence[Word]) -> Iterator[SubwordWindow]:
        """Encode `words` as one or more consecutive windows. Every word is in exactly one window."""
        texts = [f" {word.form}" for word in words]
        window = SubwordWindow([*self._prefix_ids], [])
        for input_ids in self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]:
            subword_ids = input_ids[:_MAX_SUBWORDS_PER_WORD] or [self.tokenizer.unk_token_id]
            if len(window.subword_ids) + len(subword_ids) > self._max_length:
                yield SubwordWindow(window.subword_ids + self._suffix_ids, window.word_starts)
                window = SubwordWindow([*self._prefix_ids], [])
            window.word_starts.append(len(window.subword_ids))
            window.subword_ids.extend(subword_ids)
        yield SubwordWindow(window.subword_ids + self._suffix_ids, window.word_starts)

    def compute_logits(self, model: Any, windows: Sequence[SubwordWindow]) -> torch.Tensor:
        """Run `model` on one batch of windows, and return the logits of each word's first subword, in order."""
        rows = [torch.tensor(window.subword_ids) for window in windows]
        input_ids = pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id or 0)
        attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        output = model(input_ids=input_ids.to(model.device), attention_mask=attention_mask.to(model.device))
        word_logits = [row[window.word_starts] for row, window in zip(output.logits, windows, strict=True)]
        return torch.cat(word_logits).float().cpu()


class TransformerTagger:
    """A `Tagger` for the `transformer` engine and for `--accurate`.

    Args:
        model_name: A Hugging Face model id or a local directory.
        label_map: Maps the model's lowercase entity types to output types, or to `O`. Other types keep their name.

    Attributes:
        native_types: The model's lowercase entity types, before `label_map` is applied.

    Raises:
        ModelError: The model cannot be loaded, or has no token classification head.
    """

    is_slow = True

    def __init__(self, model_name: str, label_map: Mapping[str, str]) -> None:
        with translate_loading_errors(model_name):
            self._model, loading_info = AutoModelForTokenClassification.from_pretrained(
                model_name, use_safetensors=True, output_loading_info=True
            )
            self._encoder = SubwordEncoder(model_name)
        if loading_info["missing_keys"]:
            raise ModelError(
                f"{model_name} is not trained for token classification: it has no weights for "
                f"{min(loading_info['missing_keys'])}. Use a model that is fine-tuned for NER."
            )
        self._model.to(get_best_device()).eval()
        native_labels = [_parse_label(label) for _, label in sorted(self._model.config.id2label.items())]
        self.native_types = {name.lower() for _, name in native_labels if name != OUTSIDE_LABEL}
        mapped_labels = [(offset, label_map.get(name.lower(), name)) for offset, name in native_labels]
        types = list(dict.fromkeys(name for _, name in mapped_labels if name != OUTSIDE_LABEL))
        self.labels = build_bio_labels(types)
        self.transitions = np.zeros((len(self.labels), len(self.labels)), np.float32)
        indices = [0 if name == OUTSIDE_LABEL else 2 * types.index(name) + offset for offset, name in mapped_labels]
        # Shape (native labels, output labels). It sums the probabilities of the labels that are mapped together.
        self._label_projection = np.eye(len(self.labels), dtype=np.float32)[indices]

    def compute_emissions(self, segments: Segments, pos_tags: Indices) -> ScoreArray:
        """Return the log probability of each label at each token. See `Tagger.compute_emissions`."""
        probabilities = self.predict_label_probabilities(segments.to_sequences())
        previous_type_probabilities = np.roll(probabilities[:, 1::2] + probabilities[:, 2::2], 1, axis=0)
        previous_type_probabilities[segments.offsets[:-1]] = 0
        # In the IOB1 and IO schemes, an I- label that does not follow a word of its type starts an entity.
        implicit_begin_probabilities = probabilities[:, 2::2] * (1 - previous_type_probabilities)
        probabilities[:, 1::2] += implicit_begin_probabilities
        probabilities[:, 2::2] -= implicit_begin_probabilities
        return np.log(probabilities + np.float32(1e-9))

    def predict_label_probabilities(self, sequences: Sequence[Sequence[Word]]) -> ScoreArray:
        """Return the probability of each label for every word of `sequences`, in order."""
        windows = [window for words in sequences for window in self._encoder.iter_windows(words)]
        # Batching windows of similar length minimizes padding.
        by_length = sorted(range(len(windows)), key=lambda index: -len(windows[index].subword_ids))
        # One more element than windows, so that the concatenation also works without input.
        window_outputs = [np.empty((0, len(self._label_projection)), np.float32)] * (len(windows) + 1)
        start = 0
        while start < len(by_length):
            batch = by_length[start : start + _BATCH_SUBWORD_COUNT // len(windows[by_length[start]].subword_ids)]
            with torch.inference_mode():
                logits = self._encoder.compute_logits(self._model, [windows[index] for index in batch])
                batch_output = logits.softmax(1).numpy()
            ends = np.cumsum([len(windows[index].word_starts) for index in batch])
            for index, window_output in zip(batch, np.split(batch_output, ends[:-1]), strict=True):
                window_outputs[index] = window_output
            start += len(batch)
        probabilities: ScoreArray = np.concatenate(window_outputs) @ self._label_projection
        return probabilities


def _parse_label(label: str) -> tuple[int, str]:
    """Return `_BEGIN` or `_INSIDE`, and the entity type. A label without a prefix counts as `_INSIDE`."""
    if label[0] in _LABEL_OFFSET_BY_PREFIX and label[1:2] in ("-", "_"):
        return _LABEL_OFFSET_BY_PREFIX[label[0]], label[2:]
    return _INSIDE, label
