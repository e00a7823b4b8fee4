"""Scores language identification, Dutch and Spanish: `python -m benchmarks.languages COMMAND --data DIRECTORY`."""

import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean

import typer

from benchmarks import inputs
from benchmarks.accuracy import compute_brand_f1, compute_f1
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from mentionflow.batch import Batch, LanguagePrediction
from mentionflow.ml.model import Model
from mentionflow.pipeline import Pipeline
from mentionflow.pipeline.language import LanguageStage
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.settings import Settings
from mentionflow.training.builder import build_model
from mentionflow.training.corpus.document import CorpusLabelMap, Document
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.evaluation.metrics import (
    compare_entities,
    compare_pos_tags,
    compute_tag_accuracy,
    enrich_documents,
    score_exact_matches,
)
from mentionflow.training.recipe import read_recipe

# Each of the model's types maps to one type of the corpus, or to "O" if the corpus has no equivalent.
_COMMON_LABELS = {"person": "PER", "location": "LOC", "facility": "LOC", "product": "PROD", "job_title": "O"}
_MULTICONER_LABELS = _COMMON_LABELS | {"company": "CORP", "media": "CW", "sports_team": "GRP", "other": "GRP"}
_CALCS_LABELS = _COMMON_LABELS | {"company": "ORG", "media": "TITLE", "sports_team": "GROUP", "other": "OTHER"}
_LINCE_CODES = {"lang1": "en", "lang2": "es"}
_UMSAB_DIRECTORIES = {"en": "english", "es": "spanish", "fr": "french", "de": "german"}

app = typer.Typer(add_completion=False)


class FixedLanguageStage(BuiltinStage):
    """Replaces language identification: accepts every mention, and assigns it the language `code`."""

    name = "language"
    assigns = ("language",)

    def __init__(self, code: str) -> None:
        self._prediction = LanguagePrediction(code, 1.0, is_accepted=True)

    def process_batch(self, batch: Batch) -> None:
        """Assign the fixed language to each mention."""
        batch.languages = [self._prediction] * len(batch.mentions)


def build_monolingual_pipeline(code: str, model: Model | None = None) -> Pipeline:
    """Return a pipeline that sends every text to one model, to score it without language identification."""
    pipeline = Pipeline(Settings(languages=(code,)), model)
    pipeline.stages[0] = FixedLanguageStage(code)
    return pipeline


def run_benchmark(data_directory: Path) -> list[Measurement]:
    """Score the language codes of test splits, and what the default settings accept and filter."""
    identify = LanguageStage(["en"]).identify_language
    corpora = {("umsab", code): inputs.read_umsab(data_directory, name) for code, name in _UMSAB_DIRECTORIES.items()}
    corpora |= {("tweetlid", code): inputs.read_tweetlid(data_directory, code) for code in ("en", "es")}
    hits = {key: [identify(text).code == key[1] for text in texts] for key, texts in corpora.items()}

    def compute_acceptance(texts: list[str]) -> float:
        return 100 * fmean(identify(text).is_accepted for text in texts)

    foreign_acceptance = compute_acceptance(corpora["umsab", "fr"] + corpora["umsab", "de"])
    complaints, global_english = inputs.read_complaints(data_directory), inputs.read_umass_english(data_directory)
    return [
        *(
            Measurement(f"Language accuracy, {corpus} {code} ({len(values):,} tweets)", 100 * fmean(values), "%")
            for (corpus, code), values in hits.items()
        ),
        Measurement("  macro average", 100 * fmean(map(fmean, hits.values())), "%", minimum=93),
        Measurement("  micro average", 100 * fmean(chain(*hits.values())), "%", minimum=93),
        Measurement("English complaints accepted", compute_acceptance(complaints), "%", minimum=99.5),
        Measurement("English tweets from 130 countries accepted", compute_acceptance(global_english), "%"),
        Measurement("French and German tweets filtered", 100 - foreign_acceptance, "%", minimum=88),
    ]


def _compute_entity_f1(
    pipeline: Pipeline, documents: Sequence[Document], label_map: CorpusLabelMap
) -> tuple[float, float]:
    """Return the typed and the untyped F1 over all of the corpus's types."""
    comparisons = compare_entities(pipeline, documents, predicted_label_maps=[label_map])
    return compute_f1(comparisons), compute_f1(comparisons, typed=False)


def _score_model(code: str, loader: DatasetLoader, treebank: str, min_upos: float) -> list[Measurement]:
    pipeline = build_monolingual_pipeline(code)
    upos = compute_tag_accuracy(compare_pos_tags(pipeline, loader.load_documents(treebank, "pos")))
    typed, untyped = _compute_entity_f1(pipeline, loader.load_documents(f"multiconer-{code}-dev"), _MULTICONER_LABELS)
    posts = compare_entities(Pipeline(Settings(languages=(code,))), loader.load_documents(f"written-posts-{code}-dev"))
    return [
        Measurement(f"{code}: UPOS on {treebank}", upos, "%", minimum=min_upos),
        Measurement(f"{code}: MultiCoNER dev", typed, "F1", minimum=65),
        Measurement("  untyped", untyped, "F1"),
        Measurement(f"{code}: model-labelled posts", score_exact_matches(posts, pipeline.entity_types).f1, "F1"),
        Measurement("  companies and products as one type", compute_brand_f1(posts), "F1"),
    ]


def _score_code_switching(loader: DatasetLoader, data_directory: Path) -> list[Measurement]:
    bilingual = Pipeline(Settings(languages=("en", "es")))
    calcs = loader.load_documents("calcs-validation")
    typed, untyped = _compute_entity_f1(build_monolingual_pipeline("es"), calcs, _CALCS_LABELS)
    lince = read_corpus(data_directory / "lince-lid-spa-eng" / "dev.conll", "pos", "conll")
    mixed = [tweet for tweet in lince if _LINCE_CODES.keys() <= {span.label for span in tweet.spans}]
    return [
        Measurement("es: CALCS validation", typed, "F1", minimum=62),
        Measurement("  untyped", untyped, "F1"),
        Measurement("en,es: CALCS validation", _compute_entity_f1(bilingual, calcs, _CALCS_LABELS)[0], "F1"),
        Measurement("en,es: token language, LinCE dev", _compute_token_accuracy(bilingual, lince), "%", minimum=95),
        Measurement("  in code-switched tweets", _compute_token_accuracy(bilingual, mixed), "%"),
        *(
            Measurement(f"{code}: code-switched tweets accepted", _compute_enriched_percentage(code, mixed), "%")
            for code in ("en", "es")
        ),
    ]


def _compute_token_accuracy(pipeline: Pipeline, tweets: Sequence[Document]) -> float:
    """Score each token's language. A token without `lang` has its mention's language."""
    hits = []
    for tweet, enrichment in zip(tweets, enrich_documents(pipeline, tweets), strict=True):
        code = enrichment["language"]["code"]
        predicted = {
            offset: token.get("lang", code)
            for token in enrichment["tokens"]
            for offset in range(token["start"], token["end"])
        }
        hits += [
            predicted.get(start, code) == _LINCE_CODES[label]
            for start, _, label in tweet.spans
            if label in _LINCE_CODES
        ]
    return 100 * fmean(hits)


def _compute_enriched_percentage(code: str, tweets: Sequence[Document]) -> float:
    enrichments = enrich_documents(Pipeline(Settings(languages=(code,))), tweets)
    return 100 * fmean(enrichment["status"] == "enriched" for enrichment in enrichments)


@app.command("identification")
def report_identification(data_directory: DataDirectory) -> None:
    """Score language identification."""
    print_measurements(run_benchmark(data_directory))


@app.command("models")
def report_models(data_directory: DataDirectory) -> None:
    """Score the bundled Dutch and Spanish models.

    No split was used for training or model selection, but the model-labelled posts calibrate the confidences.
    """
    dutch, spanish = (
        DatasetLoader(read_recipe(inputs.RECIPE_DIRECTORY / f"{code}.toml"), data_directory) for code in ("nl", "es")
    )
    print_measurements(
        [
            *_score_model("nl", dutch, "alpino-test", min_upos=94),
            *_score_model("es", spanish, "gsd-test", min_upos=95),
            *_score_code_switching(spanish, data_directory),
        ]
    )


@app.command("calcs")
def report_calcs(data_directory: DataDirectory) -> None:
    """Train the Spanish network on the entity types of CALCS, and score it. Requires torch."""
    recipe = read_recipe(inputs.RECIPE_DIRECTORY / "es-calcs.toml")
    loader = DatasetLoader(recipe, data_directory)
    with tempfile.TemporaryDirectory() as directory:
        pipeline = build_monolingual_pipeline("es", build_model(recipe, loader, Path(directory) / "model"))
        typed, _ = _compute_entity_f1(pipeline, loader.load_documents("calcs-validation"), {})
    print_measurements([Measurement("es-calcs.toml: CALCS validation", typed, "F1", minimum=62)])


if __name__ == "__main__":
    app()
