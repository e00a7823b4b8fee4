"""The commands that train models: `train`, `adapt` and `teacher`."""

import logging
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from mentionflow.cli.evaluate import override_feature_groups
from mentionflow.cli.options import ENRICHMENT, INPUT, with_settings
from mentionflow.cli.run_summary import read_mentions
from mentionflow.errors import SettingsError, require_torch
from mentionflow.ml.blas import limit_blas_threads
from mentionflow.ml.labels import parse_label_map
from mentionflow.ml.model import Engine, Model, get_bundled_model_directory
from mentionflow.settings import EnrichmentSettings
from mentionflow.training.builder import build_model
from mentionflow.training.corpus.lexical import are_spelling_corpora
from mentionflow.training.corpus.readers import read_corpora
from mentionflow.training.custom_data import CustomRecipeBuilder, build_spelling_recipe
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.papers.self_training import SelfTrainer
from mentionflow.training.progress import log_progress
from mentionflow.training.recipe import MAX_SEED, FilterCombination, NerConfig, contains_recipe, read_recipe

_FILES_PANEL = "With labelled files"


def train(
    files: Annotated[
        list[Path], typer.Argument(help="CoNLL, CoNLL-U, JSON Lines or .norm files, or one .toml recipe.")
    ],
    output_directory: Annotated[Path, typer.Option("--output", "-o", help="The model directory to write.")],
    data_directory: Annotated[
        Path, typer.Option("--data", help="The directory that contains a recipe's datasets.")
    ] = Path("data"),
    engine: Annotated[
        Engine | None, typer.Option(help="The NER engine. The default is neural; crf and filters need no torch.")
    ] = None,
    base: Annotated[
        Path | None, typer.Option(help="The base model directory. The default is the bundled model.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=MAX_SEED, help="The random seed. Training is reproducible for a seed.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The number of epochs, for the neural and transformer engines.")
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(help="The Hugging Face model to fine-tune, for the transformer engine.")
    ] = None,
    combination: Annotated[
        FilterCombination | None,
        typer.Option(case_sensitive=False, help="The filter combination, for the filters engine. The default is GTRM."),
    ] = None,
    features: Annotated[str, typer.Option(help="The CRF's feature groups, as in standard,pos,bigrams.")] = "",
    from_scratch: Annotated[
        bool,
        typer.Option("--from-scratch", help="Train only the entity types in the files.", rich_help_panel=_FILES_PANEL),
    ] = False,
    dev: Annotated[
        list[Path] | None,
        typer.Option(help="A labelled file for evaluation and confidence calibration.", rich_help_panel=_FILES_PANEL),
    ] = None,
    labels: Annotated[
        str, typer.Option(help="Map entity types, as in BRAND=company,X=O.", rich_help_panel=_FILES_PANEL)
    ] = "",
) -> None:
    """Train a model for `--model`. Labelled files fine-tune the bundled model, and add their entity types to it."""
    if contains_recipe(files):
        if len(files) > 1 or from_scratch or dev or labels:
            raise SettingsError("A recipe cannot be combined with other files, --from-scratch, --dev or --labels.")
        recipe = read_recipe(files[0])
        recipe.base = base or recipe.base
        loader = DatasetLoader(recipe, data_directory)
    elif are_spelling_corpora(files):
        if from_scratch or dev or labels:
            raise SettingsError(".norm files cannot be combined with --from-scratch, --dev or --labels.")
        recipe, loader = build_spelling_recipe(files, Model(base or get_bundled_model_directory("en")))
    else:
        documents, dev_documents = read_corpora(files), read_corpora(dev or [])
        base_model, label_map = Model(base or get_bundled_model_directory("en")), parse_label_map(labels, "--labels")
        builder = CustomRecipeBuilder(base_model, engine or "neural", not from_scratch, label_map)
        with limit_blas_threads():
            recipe, loader = builder.build_recipe(documents, ", ".join(path.name for path in files), dev_documents)
    if features:
        override_feature_groups(recipe.ner or recipe.pos, features)
    if seed is not None:
        recipe.seed = seed
    if engine or epochs or encoder or combination:
        _override_engine_options(recipe.ner, engine, epochs, encoder, combination)
    name = build_model(recipe, loader, output_directory).manifest.name
    log_progress(f'Wrote the model {name}. Try it: mentionflow enrich --model {output_directory} --text "…"')


def _override_engine_options(
    ner: NerConfig | None,
    engine: Engine | None,
    epochs: int | None,
    encoder: str | None,
    combination: FilterCombination | None,
) -> None:
    if not ner:
        raise SettingsError("--engine, --epochs, --encoder and --combination require NER data or a recipe with [ner].")
    ner.engine = engine or ner.engine
    for flag, value, required in (("--encoder", encoder, "transformer"), ("--combination", combination, "filters")):
        if value and ner.engine != required:
            raise SettingsError(f"{flag} requires engine {required}, but the engine is {ner.engine}.")
    ner.transformer.encoder = encoder or ner.transformer.encoder
    ner.combination = combination or ner.combination
    if epochs:
        ner.neural.epochs = ner.transformer.epochs = epochs


@with_settings(*INPUT, *ENRICHMENT)
def adapt(
    settings: EnrichmentSettings,
    file: Annotated[Path, typer.Argument(help="A file of unlabelled mentions, or - for standard input.")],
    dev: Annotated[list[Path], typer.Option(help="A labelled file from the same domain, for evaluation.")],
    output_directory: Annotated[Path, typer.Option("--output", "-o", help="The model directory to write.")],
    rounds: Annotated[
        int, typer.Option(min=1, help="The maximum number of rounds. It stops early when F1 does not improve.")
    ] = 3,
    confidence: Annotated[
        float, typer.Option(min=0, max=1, help="The minimum confidence of every entity in a training text.")
    ] = 0.8,
    epochs: Annotated[int | None, typer.Option(min=1, help="The number of epochs per round.")] = None,
) -> None:
    """Fine-tune the model on its confident predictions and on catalog matches. It is written only if F1 improves."""
    if len(settings.languages) > 1:
        raise SettingsError(f"adapt requires exactly one language, but --languages is {','.join(settings.languages)}")
    mentions = chain.from_iterable(read_mentions(file, settings))
    texts = (text for mention in mentions for text in mention.fields.values())
    with limit_blas_threads():
        base_f1, best_f1 = SelfTrainer(settings, rounds, confidence, epochs).run(texts, dev, output_directory)
    advice = (
        f"Use it with --model {output_directory}" if best_f1 > base_f1 else "Keep the old model: nothing was written"
    )
    print(f"F1 on the dev set: {base_f1:.1f} before, {best_f1:.1f} after. {advice}")


teacher = typer.Typer(no_args_is_help=True, help="Fine-tune a large encoder, and label unlabelled posts with it.")


@teacher.callback()
def _configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mentionflow").setLevel(logging.INFO)


@teacher.command("prepare")
def prepare_job(
    recipe_path: Annotated[Path, typer.Argument(metavar="RECIPE", help="A teacher recipe.")],
    job_directory: Annotated[Path, typer.Option("--output", "-o", help="The job directory to write.")],
    data_directory: Annotated[Path, typer.Option("--data", help="The directory of the corpora.")] = Path(),
) -> None:
    """Write a job directory with the examples, the posts to label and the compressed encoder."""
    with require_torch("mentionflow teacher"):
        from mentionflow.training.teacher.encoder import pack_encoder
    from mentionflow.training.teacher.recipe import iter_job_texts, read_teacher_recipe, write_job_data

    recipe = read_teacher_recipe(recipe_path)
    write_job_data(recipe, data_directory, job_directory)
    pack_encoder(recipe.encoder, iter_job_texts(job_directory), job_directory / "encoder")


@teacher.command("run")
def run_prepared_job(
    job_directory: Annotated[Path, typer.Argument(metavar="JOB", help="A directory that `prepare` wrote.")],
    output_directory: Annotated[Path, typer.Option("--output", "-o", help="The directory for labels and scores.")],
) -> None:
    """Train, score and label, on a GPU if there is one. An interrupted job resumes when run again."""
    with require_torch("mentionflow teacher"):
        from mentionflow.training.teacher.job import run_job

    run_job(job_directory, output_directory)
