"""Runs a job directory: fine-tunes the teacher, scores it, and labels the unlabelled posts."""

import json
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

from mentionflow.errors import InputFileError
from mentionflow.training.teacher.encoder import unpack_encoder
from mentionflow.training.teacher.examples import JobSettings, TeacherExample, read_example_files, read_job_file
from mentionflow.training.teacher.labels import PredictionColumns, write_labels
from mentionflow.training.teacher.network import Collator, TeacherNetwork, TensorBatch
from mentionflow.training.teacher.scores import compute_scores

log = logging.getLogger(__name__)

_HEAD_LEARNING_RATE = 5e-4
_WARMUP_FRACTION = 0.06
_LOG_INTERVAL_STEPS, _CHECKPOINT_INTERVAL_STEPS = 100, 1500
_BATCHES_PER_BUCKET = 6
_PREDICTION_BATCH_SIZE = 512
# Negative, neutral and positive. Each corpus has its own class frequencies, and the heads predict under these.
_REFERENCE_PRIOR = np.array([0.28, 0.44, 0.28])
# The row count of each column that does not have one row for each text.
_COUNT_COLUMNS = {
    "pos_tags": "word_counts",
    "entity_offsets": "entity_counts",
    "entity_types": "entity_counts",
    "entity_sentiments": "entity_counts",
    "target_sentiments": "target_counts",
}

type WeightedExample = tuple[TeacherExample, list[float], list[float]]
"""An example with its corpus's logit offsets for the text's sentiment and for its targets'."""


def run_job(job_directory: Path, output_directory: Path) -> None:
    """Write `scores.json` and a label file for each unlabelled dataset. An interrupted job resumes when run again."""
    if not (job_directory / "encoder" / "config.json").exists():
        raise InputFileError(f"{job_directory} is not a complete job directory: run `mentionflow teacher prepare`")
    settings = JobSettings(**read_job_file(job_directory / "settings.xz"))
    torch.manual_seed(settings.seed)
    encoder, tokenizer = unpack_encoder(job_directory / "encoder")
    network = TeacherNetwork(encoder, settings).to("cuda" if torch.cuda.is_available() else "cpu")
    collator = Collator(tokenizer, encoder.config.pad_token_id, settings)
    output_directory.mkdir(parents=True, exist_ok=True)
    _train(network, collator, job_directory)
    network.eval()
    if not (scores_path := output_directory / "scores.json").exists():
        scores = {
            name: compute_scores(examples, _predict(network, collator, examples), settings)
            for name, examples in read_example_files(job_directory.glob("score/*.xz")).items()
        }
        scores_path.write_text(json.dumps(scores, indent=2) + "\n")
    for path in sorted(job_directory.glob("label/*.xz")):
        if not (labels_path := output_directory / f"{path.stem}.npz").exists():
            dataset = read_job_file(path)
            columns = _predict(network, collator, list(map(TeacherExample, dataset["texts"])))
            write_labels(labels_path, dataset["texts"], dataset["indices"], columns, dataset["pos_count"], settings)
            log.info("Labelled %d texts of %s", len(dataset["texts"]), path.stem)


def _train(network: TeacherNetwork, collator: Collator, job_directory: Path) -> None:
    settings = collator.settings
    batches = schedule_batches(read_example_files(job_directory.glob("train/*.xz")), settings)
    groups = [
        {"params": [parameter for parameter in network.encoder.parameters() if parameter.requires_grad]},
        {"params": list(network.heads.parameters()), "lr": _HEAD_LEARNING_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings.learning_rate, betas=(0.9, 0.98), eps=1e-6, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, round(_WARMUP_FRACTION * len(batches)), len(batches))
    stateful = {"network": network, "optimizer": optimizer, "schedule": schedule}
    if (checkpoint_path := job_directory / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint_path, weights_only=True).items():
            stateful[name].load_state_dict(state)
    network.train()
    recent_losses = []
    for batch in _load_batches(batches[schedule.last_epoch :], partial(_encode_training_batch, collator), network):
        losses = network.compute_losses(batch)
        head_losses = torch.stack(list(losses.values()))
        head_losses.sum().backward()
        recent_losses.append(head_losses.detach())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        step = schedule.last_epoch
        if step % _LOG_INTERVAL_STEPS == 0:
            means = zip(losses, torch.stack(recent_losses).mean(0).tolist(), strict=True)
            log.info("Step %d of %d: %s", step, len(batches), ", ".join(f"{head} {mean:.3f}" for head, mean in means))
            recent_losses.clear()
        if step % _CHECKPOINT_INTERVAL_STEPS == 0 or step == len(batches):
            partial_path = checkpoint_path.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in stateful.items()}, partial_path)
            partial_path.replace(checkpoint_path)


def schedule_batches(
    datasets: Mapping[str, Sequence[TeacherExample]], settings: JobSettings
) -> list[list[WeightedExample]]:
    """Return every batch of the run. Each dataset's passes are spread evenly over it."""
    rng = random.Random(settings.seed)
    timed: list[tuple[float, WeightedExample]] = []
    for name, examples in datasets.items():
        sentiment_offsets = _compute_logit_offsets([e.sentiment for e in examples if e.sentiment is not None])
        target_offsets = _compute_logit_offsets([label for example in examples for *_, label in example.targets])
        for example in examples:
            lowercase = replace(example, text=example.text.lower())
            for progress in np.arange(rng.random(), settings.passes[name]) / settings.passes[name]:
                is_lowercased = rng.random() < settings.lowercase_rate and len(lowercase.text) == len(example.text)
                timed.append((progress, (lowercase if is_lowercased else example, sentiment_offsets, target_offsets)))
    stream = [weighted for _, weighted in sorted(timed, key=lambda pair: pair[0])]
    batches = []
    # Sorting a few batches by length saves padding, and still mixes the corpora in each.
    for bucket in _split(stream, settings.batch_size * _BATCHES_PER_BUCKET):
        bucket_batches = _split(sorted(bucket, key=lambda weighted: len(weighted[0].text)), settings.batch_size)
        batches += rng.sample(bucket_batches, len(bucket_batches))
    return batches


def _compute_logit_offsets(labels: Sequence[int]) -> list[float]:
    """Return the log ratio of a corpus's class frequencies to the reference prior."""
    counts = np.bincount(np.array(labels, int), minlength=len(_REFERENCE_PRIOR)) + 1
    return list(map(float, np.log(counts / counts.sum() / _REFERENCE_PRIOR)))


def _encode_training_batch(collator: Collator, weighted: Sequence[WeightedExample]) -> TensorBatch:
    examples = [example for example, *_ in weighted]
    target_offsets = [offsets for example, _, offsets in weighted for _ in example.targets]
    return {
        **collator.encode_inputs(examples),
        **collator.encode_labels(examples),
        "sentiment_offsets": torch.tensor([offsets for _, offsets, _ in weighted]),
        "target_offsets": torch.tensor(target_offsets).reshape(-1, len(_REFERENCE_PRIOR)),
    }


def _predict(network: TeacherNetwork, collator: Collator, examples: Sequence[TeacherExample]) -> PredictionColumns:
    """Predict in order of length, and return the columns in the order of `examples`."""
    order = np.argsort([len(example.text) for example in examples], kind="stable")
    batches = _split([examples[index] for index in order.tolist()], _PREDICTION_BATCH_SIZE)
    outputs = [network.predict(batch) for batch in _load_batches(batches, collator.encode_inputs, network)]
    columns = {name: torch.cat([output[name] for output in outputs]).cpu().numpy() for name in outputs[0]}
    owners = {name: order.repeat(columns[counts]) for name, counts in _COUNT_COLUMNS.items()}
    return {name: column[owners.get(name, order).argsort(kind="stable")] for name, column in columns.items()}


def _load_batches(
    batches: Sequence[Any], encode: Callable[[Any], TensorBatch], network: TeacherNetwork
) -> Iterator[TensorBatch]:
    """Yield encoded batches on the network's device. Beside a GPU, other processes encode them."""
    device = next(network.parameters()).device
    worker_count = min(len(batches) // 8, (os.cpu_count() or 1) // 2, 8) if device.type == "cuda" else 0
    # Arrays pass through a pipe, where tensors would need shared memory, which containers limit.
    for arrays in DataLoader(batches, None, collate_fn=partial(_encode_arrays, encode), num_workers=worker_count):
        yield {name: torch.from_numpy(array).to(device, non_blocking=True) for name, array in arrays.items()}


def _encode_arrays(encode: Callable[[Any], TensorBatch], examples: Any) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in encode(examples).items()}


def _split[T](items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
