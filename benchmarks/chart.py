"""Plots F1 against throughput: `python -m benchmarks.chart --data DIRECTORY`. Requires the torch extra."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import typer
from matplotlib import pyplot
from matplotlib.ticker import StrMethodFormatter

from benchmarks.accuracy import compute_f1
from benchmarks.library import load_peer
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from benchmarks.timing import Subject, SupportsEnrich, time_interleaved
from mentionflow import Enricher
from mentionflow.mention import Record
from mentionflow.training.corpus.document import Document, Span
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.evaluation.metrics import compare_spans

BERT = "dslim/bert-base-NER"
CHART_PATH = Path(__file__).parent.parent / "docs" / "accuracy-speed.png"
# The corpus does not annotate these types, so predicting them is not a false positive.
_IGNORED_TYPES = (
    "job_title",
    "CARDINAL",
    "DATE",
    "LANGUAGE",
    "MONEY",
    "NORP",
    "ORDINAL",
    "PERCENT",
    "QUANTITY",
    "TIME",
)


class BertNer:
    """A BERT model that predicts only entities, through the pipeline that its model card shows."""

    def __init__(self) -> None:
        from transformers import pipeline

        self._pipeline = pipeline("ner", BERT, aggregation_strategy="first", device="cpu")

    def enrich(self, mentions: list[Record]) -> list[Record]:
        """Return a record with only the entities for each mention."""
        return [
            {"enrichment": {"entities": [{**entity, "type": entity["entity_group"]} for entity in entities]}}
            for entities in self._pipeline([mention["content"] for mention in mentions])
        ]


# Each system's factory, and the stride of the sample that it is timed on.
SYSTEMS = {"mentionflow": (Enricher, 1), "spaCy en_core_web_sm": (load_peer, 2), BERT: (BertNer, 10)}


def run_benchmark(data_directory: Path) -> dict[str, tuple[float, float]]:
    """Return each system's throughput on one core, and its untyped F1, on the WNUT-2016 test from raw text."""
    posts = read_corpus(data_directory / "wnut-2016" / "test")
    mentions: list[Record] = [{"id": index, "content": post.text} for index, post in enumerate(posts)]
    timings = time_interleaved(
        *(Subject(factory, mentions[::stride], 500 // stride) for factory, stride in SYSTEMS.values())
    )
    score = partial(_score_system, posts, mentions)
    return {name: (timing.throughput, score(SYSTEMS[name][0])) for name, timing in zip(SYSTEMS, timings, strict=True)}


def _score_system(posts: list[Document], mentions: list[Record], factory: Callable[[], SupportsEnrich]) -> float:
    predictions = (
        {Span(entity["start"], entity["end"], entity["type"]): 1.0 for entity in record["enrichment"]["entities"]}
        for record in factory().enrich(mentions)
    )
    return compute_f1(compare_spans(predictions, posts, (), (), _IGNORED_TYPES, official=False), typed=False)


def draw_chart(points: dict[str, tuple[float, float]], path: Path) -> None:
    """Save a scatter plot of each system's throughput and F1 to `path`."""
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for name, (rate, score) in points.items():
        axes.scatter(rate, score, s=70, color="#1f6feb" if name == "mentionflow" else "#6e7781", zorder=2)
        label = f"{name}\nF1 {score:.1f}, {rate:,.0f} posts/s"
        axes.annotate(label, (rate, score), xytext=(0, 9), textcoords="offset points", ha="center", fontsize=9)
    axes.set(xscale="log", xlabel="Tweets per second on one core (log scale)", ylabel="Entity F1, untyped")
    axes.set_title("WNUT-2016 test, from raw text", loc="left", fontsize=11)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.margins(0.2, 0.3)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130, metadata={"Software": None})


def main(data_directory: DataDirectory, output: Path = CHART_PATH) -> None:
    """Score and time mentionflow, the peer and a BERT model on the same posts."""
    points = run_benchmark(data_directory)
    draw_chart(points, output)
    for name, (rate, score) in points.items():
        print_measurements([Measurement(name, score, "F1"), Measurement("  throughput", rate, "posts/s")])


if __name__ == "__main__":
    typer.run(main)
