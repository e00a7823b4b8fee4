"""`mentionflow teacher` from a recipe to label files, with a tiny random encoder."""

import json
from itertools import product

import pytest

from mentionflow.training.teacher.labels import read_labels
from tests.support.training_fixtures import run_command

pytestmark = pytest.mark.torch

BRANDS = ["zorbo", "quux bank", "flimt"]
VERBS = {"love": "positive", "saw": "neutral", "hate": "negative"}
POOL = ["we hate quux bank today", "i love zorbo", "they saw flimt 🤬"]


def write_encoder(directory):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *dict.fromkeys(" ".join([*POOL, "you"]).split()[:-2]), "you"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(words), hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    BertModel(config).save_pretrained(directory)


def test_teacher_learns_all_heads_labels_in_order_and_resumes(tmp_path):
    write_encoder(tmp_path / "encoder")
    for name, subjects in {"train": ["i", "we", "they"], "dev": ["you"]}.items():
        lines = [
            f"{label}\t{subject} {verb} [{brand}](company-{label}){suffix}\n"
            for subject, (verb, label), brand, suffix in product(subjects, VERBS.items(), BRANDS, ["", " today"])
        ]
        (tmp_path / f"{name}.txt").write_text("".join(lines))
    (tmp_path / "pool.txt").write_text("\n".join(POOL))
    (tmp_path / "teacher.toml").write_text(f"""
        encoder = "{tmp_path / "encoder"}"
        types = ["company", "person"]
        batch_size = 9
        learning_rate = 0.005
        train.entities.train = 60
        score.entities = ["dev"]
        label.pool = 1
        datasets.train = {{ files = ["train.txt"], format = "sentiment-inline" }}
        datasets.dev = {{ like = "train", files = ["dev.txt"] }}
        datasets.pool = {{ files = ["pool.txt"], format = "text" }}
    """)
    job_directory, output_directory = tmp_path / "job", tmp_path / "labels"
    run_command("teacher", "prepare", tmp_path / "teacher.toml", "--data", tmp_path, "-o", job_directory)
    run_command("teacher", "run", job_directory, "-o", output_directory)

    scores = json.loads((output_directory / "scores.json").read_text())["dev.entities"]
    assert min(scores.values()) >= 90
    labelled = list(read_labels(output_directory / "pool.npz", POOL))
    first_spans = [item.text[item.spans[0].start : item.spans[0].end] for item in labelled]
    assert first_spans == ["quux bank", "zorbo", "flimt"]
    assert [item.sentiment.index(max(item.sentiment)) for item in labelled] == [0, 2, 1]
    assert [item.spans[0].sentiment.index(max(item.spans[0].sentiment)) for item in labelled] == [0, 2, 1]
    assert [len(item.pos) for item in labelled] == [5, 0, 0]

    checkpoint_time = (job_directory / "checkpoint.pt").stat().st_mtime_ns
    (output_directory / "pool.npz").unlink()
    run_command("teacher", "run", job_directory, "-o", output_directory)
    assert list(read_labels(output_directory / "pool.npz", POOL)) == labelled
    assert (job_directory / "checkpoint.pt").stat().st_mtime_ns == checkpoint_time
