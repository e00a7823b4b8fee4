"""`mentionflow evaluate`: score a model on a labelled corpus, or run an experiment that its flags describe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from mentionflow.cli.options import ENRICHMENT, with_settings
from mentionflow.cli.score_display import ScorePrinter, log_timings
from mentionflow.errors import InputFileError, SettingsError
from mentionflow.lang.registry import ModelRegistry
from mentionflow.ml.blas import limit_blas_threads
from mentionflow.ml.labels import UNIVERSAL_POS, parse_label_map
from mentionflow.settings import EnrichmentSettings
from mentionflow.training.corpus.document import CorpusTask, collect_labels
from mentionflow.training.corpus.lexical import are_spelling_corpora, read_spelling_corpus
from mentionflow.training.corpus.readers import read_corpora
from mentionflow.training.corpus.text_files import get_format_suffix
from mentionflow.training.custom_data import build_cross_validation_recipe
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.evaluation.experiment import Experiment
from mentionflow.training.evaluation.metrics import (
    ScoringScheme,
    SpanComparison,
    compare_pos_tags,
    compare_to_corpus,
    create_pipeline,
)
from mentionflow.training.evaluation.spelling import WordComparison, compare_spelling
from mentionflow.training.papers.feature_groups import validate_feature_groups
from mentionflow.training.papers.tagsets import TIAN_TAG_MAP, Tagset, validate_tagset
from mentionflow.training.recipe import TaggerConfig, contains_recipe, read_recipe

# The groups that need no extra data and overlap little with `standard`.
_DEFAULT_ABLATION_GROUPS = "standard,class-pairs,orthographic,shapes,lexical,bigrams,non-standard,emoji"

EvaluationTask = Literal["ner", "pos", "spelling"]

_EXPERIMENT_PANEL = "Experiments (train a tagger, then score it)"


class ExperimentOverrides(NamedTuple):
    """The flags that override a recipe."""

    task: CorpusTask | None
    features: str
    engine: Literal["crf", "filters"] | None
    folds: int | None
    tagset: Tagset | None
    ablate: bool


def create_experiment(
    files: Sequence[Path],
    data_directory: Path,
    settings: EnrichmentSettings,
    label_map: Mapping[str, str],
    overrides: ExperimentOverrides,
) -> Experiment:
    """Return the experiment for one recipe file, or a cross-validation over corpus files.

    Raises:
        SettingsError: The flags conflict with each other or with the recipe.
    """
    task, features, engine, folds, tagset, ablate = overrides
    if contains_recipe(files):
        if len(files) > 1 or label_map:
            raise SettingsError("A recipe cannot be combined with other files or --labels.")
        recipe = read_recipe(files[0])
        recipe.base = settings.model or recipe.base
        loader = DatasetLoader(recipe, data_directory)
    else:
        recipe, loader = build_cross_validation_recipe(
            files, task or "ner", ModelRegistry(settings).default_model, label_map
        )
        features = features or (_DEFAULT_ABLATION_GROUPS if ablate and engine != "filters" else "")
    task = task or ("ner" if recipe.ner else "pos")
    if features:
        override_feature_groups(recipe.pos if task == "pos" else recipe.ner, features)
    if engine == "filters" and task == "pos":
        raise SettingsError("--engine filters supports only NER. Use --engine crf for POS tagging.")
    if engine and recipe.ner:
        recipe.ner.engine = engine
    if folds:
        recipe.experiment.test, recipe.experiment.folds = None, folds
    recipe.experiment.tagset = tagset or recipe.experiment.tagset
    return Experiment(recipe, loader, task)


def override_feature_groups(config: TaggerConfig | None, features: str) -> None:
    """Set a tagger's CRF feature groups from the comma-separated value of `--features`."""
    if not config:
        raise SettingsError("--features requires a tagger to train: labelled files, or a recipe with [pos] or [ner].")
    try:
        config.crf.features = validate_feature_groups([name.strip() for name in features.split(",")])
    except ValueError as error:
        raise SettingsError(f"--features: {error}.") from error


@with_settings(*ENRICHMENT)
def evaluate(
    corpora: Annotated[
        list[Path],
        typer.Argument(help="CoNLL, CoNLL-U, JSON Lines or .norm files, or one .toml recipe.", show_default=False),
    ],
    settings: EnrichmentSettings,
    task: Annotated[
        EvaluationTask | None,
        typer.Option(help="The default is spelling for .norm files, pos for CoNLL-U without entities, and else ner."),
    ] = None,
    scheme: Annotated[ScoringScheme, typer.Option(help="The scoring scheme of the per-type table.")] = "conll",
    labels: Annotated[
        str, typer.Option(help="Map the corpus's and the model's entity types, as in ORG=company,MISC=O.")
    ] = "",
    official: Annotated[bool, typer.Option(help="Score on the corpus's types and tokens, as papers do.")] = False,
    errors: Annotated[bool, typer.Option(help="List each error.")] = False,
    json: Annotated[bool, typer.Option(help="Print all scores as JSON.")] = False,
    tagset: Annotated[Tagset | None, typer.Option(help="The POS tagset to score in. tian has 17 tags.")] = None,
    data_directory: Annotated[
        Path,
        typer.Option("--data", help="The directory of a recipe's datasets.", rich_help_panel=_EXPERIMENT_PANEL),
    ] = Path("data"),
    folds: Annotated[
        int | None, typer.Option(min=2, help="The number of cross-validation folds.", rich_help_panel=_EXPERIMENT_PANEL)
    ] = None,
    features: Annotated[
        str, typer.Option(help="The CRF's feature groups, as in standard,bigrams.", rich_help_panel=_EXPERIMENT_PANEL)
    ] = "",
    engine: Annotated[
        Literal["crf", "filters"] | None, typer.Option(help="The NER engine.", rich_help_panel=_EXPERIMENT_PANEL)
    ] = None,
    ablate: Annotated[
        bool, typer.Option(help="Report the score and time of each feature group.", rich_help_panel=_EXPERIMENT_PANEL)
    ] = False,
) -> None:
    """Enrich a corpus's raw texts, and score the predictions against its gold labels."""
    task, printer = task or _detect_task(corpora, tagset), ScorePrinter(json, errors)
    is_experiment = contains_recipe(corpora) or ablate or folds or features or engine
    label_map = parse_label_map(labels, "--labels")
    with limit_blas_threads():
        if task == "spelling":
            if is_experiment:
                raise SettingsError(
                    "Spelling cannot be scored with a recipe, --folds, --features, --engine or --ablate."
                )
            printer.print_spelling_scores(_compare_spelling(corpora, settings))
        elif is_experiment:
            overrides = ExperimentOverrides(task, features, engine, folds, tagset, ablate)
            experiment = create_experiment(corpora, data_directory, settings, label_map, overrides)
            _run_experiment(experiment, ablate, scheme, printer)
        elif task == "pos":
            printer.print_pos_scores(_compare_pos_tags(corpora, settings, tagset), tagset or "universal")
        else:
            printer.print_entity_scores(_compare_entities(corpora, settings, label_map, official), scheme)


def _detect_task(corpora: Sequence[Path], tagset: Tagset | None) -> EvaluationTask | None:
    """Return None for a recipe, whose tables then determine the task."""
    if tagset:
        return "pos"
    if contains_recipe(corpora):
        return None
    if are_spelling_corpora(corpora):
        return "spelling"
    is_treebank = all(get_format_suffix(path) == ".conllu" for path in corpora)
    return "pos" if is_treebank and not collect_labels(read_corpora(corpora)) else "ner"


def _run_experiment(experiment: Experiment, ablate: bool, scheme: ScoringScheme, printer: ScorePrinter) -> None:
    if ablate:
        printer.print_ablation(experiment.task, experiment.run_ablation())
        return
    result = experiment.run()
    log_timings(result)
    if experiment.task == "pos":
        printer.print_pos_scores(result.comparisons, experiment.tagset)
    else:
        printer.print_entity_scores(result.comparisons, scheme)


def _compare_entities(
    corpora: Sequence[Path], settings: EnrichmentSettings, label_map: Mapping[str, str], official: bool
) -> list[SpanComparison]:
    documents = read_corpora(corpora)
    if not collect_labels(documents):
        raise InputFileError("The corpus contains no entities to evaluate on.")
    return compare_to_corpus(create_pipeline(settings), documents, label_map, official)


def _compare_pos_tags(
    corpora: Sequence[Path], settings: EnrichmentSettings, tagset: Tagset | None
) -> list[SpanComparison]:
    if tagset == "own":
        raise SettingsError("--tagset own requires --folds, to train a tagger on that tagset. Served models use UPOS.")
    documents, tag_map = read_corpora(corpora, "pos"), TIAN_TAG_MAP if tagset == "tian" else {}
    validate_tagset(documents, tag_map, set(tag_map.values()) or UNIVERSAL_POS)
    comparisons = compare_pos_tags(create_pipeline(settings), documents, tag_map)
    if not any(comparison.gold for comparison in comparisons):
        raise InputFileError("The corpus contains no tagged words to evaluate on.")
    return comparisons


def _compare_spelling(corpora: Sequence[Path], settings: EnrichmentSettings) -> list[WordComparison]:
    documents = [document for path in corpora for document in read_spelling_corpus(path)]
    pipeline = create_pipeline(settings)
    comparisons = compare_spelling(pipeline, documents, pipeline.model_registry.default_model.spelling_corrector)
    if all(raw_text == expected for raw_text, expected, _ in comparisons):
        raise InputFileError("The spelling pairs contain no corrections to evaluate on.")
    return comparisons
