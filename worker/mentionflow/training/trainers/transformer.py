"""Fine-tunes a Hugging Face encoder for NER, and distils it: its soft labels on unlabelled posts train the CNN."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
import xxhash
from transformers import AutoModelForTokenClassification, get_linear_schedule_with_warmup

from mentionflow.errors import SettingsError
from mentionflow.ml.decoding import ScoreArray
from mentionflow.ml.labels import OUTSIDE_LABEL, get_entity_types
from mentionflow.ml.model import Model
from mentionflow.ml.transformer import (
    SubwordEncoder,
    SubwordWindow,
    TransformerTagger,
    autocast_bfloat16,
    get_best_device,
    translate_loading_errors,
)
from mentionflow.text.patterns import TokenRules
from mentionflow.training.corpus.document import CorpusLabelMap, Document, map_label
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.progress import log_progress, track_progress
from mentionflow.training.recipe import DistillationConfig, TransformerConfig
from mentionflow.training.trainers.examples import AugmentingSampler, Example, split_into_examples, tokenize_documents

type _LabelledWindow = tuple[SubwordWindow, torch.Tensor]

_WARMUP_FRACTION = 0.06
_HEAD_LEARNING_RATE = 1e-3

_SHARD_SIZE = 1000


def train_transformer(
    sampler: AugmentingSampler, config: TransformerConfig, encoder: str, output_directory: Path, seed: int
) -> None:
    """Fine-tune `encoder`, a model name or directory, and save the token classifier with its tokenizer."""
    torch.manual_seed(seed)
    with translate_loading_errors(encoder):
        subwords = SubwordEncoder(encoder)
        model = _load_classifier(encoder, sampler.labels, config.frozen_layers).to(get_best_device()).train()
    rng = random.Random(seed)
    epochs = [_make_batches(sampler.sample_epoch(), subwords, config.batch_size, rng) for _ in range(config.epochs)]
    encoder_parameters = [parameter for parameter in model.base_model.parameters() if parameter.requires_grad]
    head_group = {"params": list(model.classifier.parameters()), "lr": _HEAD_LEARNING_RATE}
    optimizer = torch.optim.AdamW([{"params": encoder_parameters}, head_group], lr=config.learning_rate, fused=True)
    step_count = sum(map(len, epochs))
    scheduler = get_linear_schedule_with_warmup(optimizer, round(_WARMUP_FRACTION * step_count), step_count)
    # Dividing by each batch's own word count would overweight the words of short posts.
    mean_word_count = sum(len(target) for batches in epochs for batch in batches for _, target in batch) / step_count
    for epoch, batches in enumerate(epochs, 1):
        total_loss, description = 0.0, f"Transformer epoch {epoch} of {len(epochs)}"
        for batch in track_progress(batches, len(batches), description):
            windows, targets = zip(*batch, strict=True)
            with autocast_bfloat16():
                log_probabilities = subwords.compute_logits(model, windows).log_softmax(1)
            loss = -(log_probabilities + torch.cat(targets).log()).logsumexp(1).sum() / mean_word_count
            loss.backward()
            torch.nn.utils.clip_grad_norm_(encoder_parameters, 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            total_loss += loss.item()
        log_progress(f"{description}: loss {total_loss / len(batches):.4f}")
    model.save_pretrained(output_directory)
    subwords.tokenizer.save_pretrained(output_directory)


class NerTeacher:
    """A transformer model that labels posts. This dominates training time, so labels are cached per shard.

    Args:
        directory: The teacher's model directory. The cache is its subdirectory `labelled`.
        student_rules: The student's tokenizer rules.
    """

    def __init__(self, directory: Path, student_rules: TokenRules) -> None:
        model = Model(directory)
        self._student_rules = student_rules
        self.provenance = model.get_component("ner").sources
        self._tagger = TransformerTagger(str(model.get_verified_files("ner")[0].parent), {})
        self._checksums = model.get_component("ner").files
        self._cache_directory = directory / "labelled"

    def label_shards(
        self, shards: Sequence[Sequence[Document]], student_labels: Sequence[str], label_map: CorpusLabelMap
    ) -> list[Example]:
        """Return examples whose targets are the teacher's probabilities, projected onto `student_labels`.

        Raises:
            SettingsError: A teacher type, after applying `label_map`, is not among the student's types.
        """
        projection = self._build_projection(student_labels, label_map)
        examples = []
        for shard in track_progress(shards, len(shards), "Labelling shards with the teacher"):
            tokens = tokenize_documents(shard, self._student_rules)
            sequences = tokens.segments.to_sequences()
            cache_key = orjson.dumps([self._checksums, [[word.form for word in words] for words in sequences]])
            path = self._cache_directory / f"{xxhash.xxh3_64_hexdigest(cache_key)}.npy"
            if not path.exists():
                self._cache_directory.mkdir(exist_ok=True)
                temporary_path = path.with_suffix(".part.npy")
                with autocast_bfloat16():
                    np.save(temporary_path, self._tagger.predict_label_probabilities(sequences).astype(np.float16))
                temporary_path.replace(path)
            examples += split_into_examples(tokens, np.load(path).astype(np.float32) @ projection)
        return examples

    def _build_projection(self, labels: Sequence[str], label_map: CorpusLabelMap) -> ScoreArray:
        """Return a one-hot matrix of teacher by student labels. A type goes to the first type that it maps to."""
        label_ids = [0]
        for teacher_type in get_entity_types(self._tagger.labels):
            mapped = map_label(teacher_type, label_map)[0]
            if mapped != OUTSIDE_LABEL and mapped not in get_entity_types(labels):
                raise SettingsError(
                    f"The teacher has entity type {mapped!r}. Add it to the recipe's ner.types or ner.fold."
                )
            label_ids += (
                [0, 0] if mapped == OUTSIDE_LABEL else [labels.index(f"B-{mapped}"), labels.index(f"I-{mapped}")]
            )
        return np.eye(len(labels), dtype=np.float32)[label_ids]


def sample_unlabelled_shards(config: DistillationConfig, loader: DatasetLoader) -> list[list[Document]]:
    """Sample distinct posts in a fixed order, so that a larger count only appends shards and the cache stays valid."""
    seen_keys = {
        document.compute_dedup_key() for name in config.skip for document in loader.load_documents(name, "text")
    }
    shards = []
    for name, count in config.texts.items():
        by_key = {document.compute_dedup_key(): document for document in loader.load_training_documents(name, "text")}
        documents = [document for key, document in by_key.items() if key not in seen_keys]
        seen_keys |= by_key.keys()
        random.Random(0).shuffle(documents)
        sample = documents[:count]
        shards += [sample[start : start + _SHARD_SIZE] for start in range(0, len(sample), _SHARD_SIZE)]
    return shards


def _load_classifier(encoder: str, labels: Sequence[str], frozen_layer_count: int) -> Any:
    model = AutoModelForTokenClassification.from_pretrained(
        encoder,
        id2label=dict(enumerate(labels)),
        label2id={label: label_id for label_id, label in enumerate(labels)},
        ignore_mismatched_sizes=True,
    )
    # The embeddings are a third of the parameters, and a small corpus would update few of them.
    model.get_input_embeddings().requires_grad_(False)
    if frozen_layer_count:
        layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        model.base_model.requires_grad_(False)
        layers[frozen_layer_count:].requires_grad_(True)
    return model


def _make_batches(
    examples: Sequence[Example], subwords: SubwordEncoder, batch_size: int, rng: random.Random
) -> list[list[_LabelledWindow]]:
    """Bucket windows by length to minimize padding, and shuffle the batches."""
    by_length = sorted(_split_into_windows(examples, subwords), key=_count_subwords)
    batches = [by_length[start : start + batch_size] for start in range(0, len(by_length), batch_size)]
    rng.shuffle(batches)
    return batches


def _count_subwords(labelled_window: _LabelledWindow) -> int:
    return len(labelled_window[0].subword_ids)


def _split_into_windows(examples: Sequence[Example], subwords: SubwordEncoder) -> Iterator[_LabelledWindow]:
    for words, target in examples:
        windows = list(subwords.iter_windows(words))
        yield from zip(
            windows, torch.tensor(target).split([len(window.word_starts) for window in windows]), strict=True
        )
