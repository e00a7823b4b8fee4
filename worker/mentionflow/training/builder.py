"""Building a model directory from a recipe: its components, manifest and model card."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import orjson
import xxhash

from mentionflow.errors import SettingsError, require_torch
from mentionflow.ml.model import (
    MANIFEST_FILE_NAME,
    Component,
    ComponentName,
    DatasetProvenance,
    Engine,
    Manifest,
    Model,
    compute_checksum,
)
from mentionflow.ml.ner import Calibration
from mentionflow.ml.weights import Weights
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.evaluation.metrics import (
    compare_entities,
    create_model_pipeline,
    fit_calibration,
    score_exact_matches,
)
from mentionflow.training.papers.feature_tables import build_feature_tables
from mentionflow.training.progress import log_progress
from mentionflow.training.recipe import (
    CodeSwitchingConfig,
    LexiconConfig,
    NerConfig,
    PosConfig,
    Recipe,
    ReplacementsConfig,
    SpellingConfig,
)
from mentionflow.training.trainers.lexicon import train_code_switching, train_lexicon, train_replacements
from mentionflow.training.trainers.spelling.examples import load_spelling_documents
from mentionflow.training.trainers.spelling.statistics import collect_spelling_statistics
from mentionflow.training.trainers.spelling.warm_start import update_spelling_corrector
from mentionflow.training.trainers.taggers import NerTrainer, check_engine_installed, train_pos_tagger

_MODEL_CARD_NAME = "README.md"


def build_model(recipe: Recipe, loader: DatasetLoader, output_directory: Path) -> Model:
    """Train the components that `recipe` configures, and copy the others from its base model.

    `output_directory` is written only after training succeeds, so it may be the base model's directory.

    Raises:
        MentionflowError: The recipe, its data or `output_directory` is unusable.
    """
    recipe.validate_engine_options()
    if (tagset := recipe.experiment.tagset) != "universal":
        raise SettingsError(f"experiment.tagset {tagset!r} is only for mentionflow evaluate. Served models use UPOS.")
    if recipe.ner:
        check_engine_installed(recipe.ner.engine)
    validate_output_directory(output_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory, "model")).mkdir()
        _ModelBuilder(recipe, loader, directory).build()
        copy_model(directory, output_directory)
    return Model(output_directory)


def validate_output_directory(directory: Path) -> None:
    """Check before training that `directory` is writable, and is new, empty or a model directory."""
    with _translate_write_errors(directory):
        is_reusable = directory.is_dir() and (
            (directory / MANIFEST_FILE_NAME).is_file() or not any(directory.iterdir())
        )
        if directory.exists() and not is_reusable:
            raise SettingsError(f"{directory} exists and is not empty or a model directory. Choose another --output.")
        existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_ancestor).close()


def copy_model(directory: Path, output_directory: Path) -> None:
    """Copy a model's files into `output_directory`, preserving any other files there.

    All files are copied before the first is renamed into position, so a failed copy leaves an existing model intact.
    Renaming also leaves the targets of any links in `output_directory` unchanged.
    """
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    with _translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=output_directory) as temporary_directory:
            staging_directory = shutil.copytree(directory, Path(temporary_directory, "model"))
            for path in sorted(paths, key=Path(MANIFEST_FILE_NAME).__eq__):  # The manifest is last.
                (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / path).replace(output_directory / path)


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(f"Cannot write {directory}: {error.strerror or error}") from error


def _add_new_language_defaults(recipe: Recipe) -> Recipe:
    """Default `[lexicon]` and `[replacements]` to the taggers' corpora, for a language without a base model."""
    if not (recipe.pos and recipe.ner):
        raise SettingsError(f"There is no base model for {recipe.language}, so the recipe requires [pos] and [ner].")
    texts = [*recipe.pos.corpora, *recipe.ner.corpora]
    lexicon = recipe.lexicon or LexiconConfig(texts=texts)
    replacements = recipe.replacements or ReplacementsConfig(texts=texts)
    return recipe.model_copy(update={"lexicon": lexicon, "replacements": replacements})


class _ModelBuilder:
    def __init__(self, recipe: Recipe, loader: DatasetLoader, directory: Path) -> None:
        self._recipe = recipe
        self._loader = loader
        self._directory = directory
        name, token_rules = recipe.name or recipe.language, recipe.resolve_token_rules()
        self._manifest = Manifest(name=name, language=recipe.language, tokens=token_rules, parts={})
        self._model = Model(directory, self._manifest)
        self._dev_f1: dict[str, float] = {}

    def build(self) -> None:
        recipe = self._recipe if self._recipe.has_base else _add_new_language_defaults(self._recipe)
        if recipe.lexicon and not (recipe.pos and recipe.ner and not recipe.ner.warm_start):
            raise SettingsError("[lexicon] requires [pos] and [ner] without warm_start: both taggers depend on it.")
        self._train_lexicon(recipe.lexicon) if recipe.lexicon else self._copy_component("lexicon")
        self._train_replacements(recipe.replacements) if recipe.replacements else self._copy_component("replacements")
        if recipe.mixing:
            self._train_code_switching(recipe.mixing)
        elif recipe.has_base and "mixing" in self._recipe.load_base_model().manifest.parts:
            self._copy_component("mixing")
        if recipe.spelling:
            self._train_spelling(recipe.spelling)
        elif not recipe.replacements and "spelling" in self._recipe.load_base_model().manifest.parts:
            # With new replacements the base's corrector is not copied, because it would take precedence over them.
            self._copy_component("spelling")
        self._train_pos(recipe.pos) if recipe.pos else self._copy_component("pos")
        self._train_ner(recipe.ner) if recipe.ner else self._copy_component("ner")
        if not recipe.name:
            checksums = orjson.dumps([component.files for component in self._manifest.parts.values()])
            self._manifest.name = f"{recipe.language}-{xxhash.xxh32_hexdigest(checksums)}"
        (self._directory / MANIFEST_FILE_NAME).write_text(self._manifest.model_dump_json(indent=2) + "\n", "utf-8")
        card = _format_model_card(self._manifest, self._model.ner.types, self._dev_f1)
        (self._directory / _MODEL_CARD_NAME).write_text(card, "utf-8")

    def _copy_component(self, name: ComponentName) -> None:
        base_model = self._recipe.load_base_model()
        for path in base_model.get_verified_files(name):
            destination = self._directory / path.relative_to(base_model.directory)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, destination)
        self._manifest.parts[name] = base_model.get_component(name)

    def _register_component(self, name: ComponentName, paths: Iterable[Path], engine: Engine | None = None) -> None:
        """Add a trained component to the manifest, with the provenance recorded since the previous one."""
        files = {path.relative_to(self._directory).as_posix(): compute_checksum(path) for path in paths}
        self._manifest.parts[name] = Component(files=files, sources=self._loader.pop_provenance(), engine=engine)

    def _save_component(self, name: ComponentName, weights: Weights, engine: Engine | None = None) -> None:
        weights.save(path := self._directory / f"{name}.safetensors")
        self._register_component(name, [path], engine)

    def _train_lexicon(self, config: LexiconConfig) -> None:
        log_progress("Training the lexicon")
        self._save_component("lexicon", train_lexicon(config, self._loader, self._recipe.seed))

    def _train_replacements(self, config: ReplacementsConfig) -> None:
        log_progress("Training the replacement dictionary")
        path = self._directory / "replacements.json"
        path.write_bytes(orjson.dumps(train_replacements(config, self._loader, self._model.lexicon)))
        self._register_component("replacements", [path])

    def _train_code_switching(self, config: CodeSwitchingConfig) -> None:
        log_progress(f"Training the code-switching model for {self._recipe.language} and {config.partner}")
        self._save_component("mixing", train_code_switching(self._recipe.language, config, self._loader))

    def _train_spelling(self, config: SpellingConfig) -> None:
        log_progress("Training the spelling corrector")
        if config.warm_start:
            self._update_spelling(config)
            return
        with require_torch("Training a spelling corrector from scratch"):
            from mentionflow.training.trainers.spelling.corrector import train_spelling_corrector
        documents = load_spelling_documents(config, self._loader)
        statistics = collect_spelling_statistics(config, self._loader)
        self._save_component("spelling", train_spelling_corrector(config, statistics, documents, self._recipe.seed))

    def _update_spelling(self, config: SpellingConfig) -> None:
        weights, unambiguous = update_spelling_corrector(config, self._loader, self._recipe.load_base_model())
        self._save_component("spelling", weights)
        # NER reads the replacements. Without the new words it may tag them as entities, which are never corrected.
        (path,) = self._model.get_verified_files("replacements")
        content = orjson.loads(path.read_bytes())
        content["replacements"] |= unambiguous
        path.write_bytes(orjson.dumps(content))
        self._loader.record_datasets(config.corpora)
        self._loader.inherit_provenance(self._model.get_component("replacements").sources)
        self._register_component("replacements", [path])

    def _train_pos(self, config: PosConfig) -> None:
        log_progress("Training the POS tagger")
        seed = self._recipe.seed
        tables = build_feature_tables(config.crf, self._loader, seed)
        self._save_component("pos", train_pos_tagger(config, self._loader, self._model, tables, seed), "crf")
        self._manifest.parts["pos"].normalized = config.normalized

    def _train_ner(self, config: NerConfig) -> None:
        log_progress(f"Training the entity recognizer ({config.engine})")
        base_model = self._recipe.load_base_model() if config.warm_start else None
        warm_start_model = (
            base_model if base_model and base_model.get_component("ner").engine == config.engine else None
        )
        paths = NerTrainer(config, self._loader, self._model, warm_start_model, self._recipe.seed).train()
        self._register_component("ner", paths, config.engine)
        default = warm_start_model.get_component("ner").calibration if warm_start_model else Calibration()
        self._manifest.parts["ner"].calibration = self._calibrate_on_dev(config) or default

    def _calibrate_on_dev(self, config: NerConfig) -> Calibration | None:
        """Record F1 on each dev set, and fit a calibration if they yield enough predictions."""
        if not config.dev:
            return None
        pipeline, all_comparisons = create_model_pipeline(self._model), []
        for name in config.dev:
            dataset, documents = self._loader.get_config(name), self._loader.load_documents(name)
            label_maps = [dataset.labels, config.fold]
            comparisons = compare_entities(pipeline, documents, label_maps, ignored_types=dataset.unmarked)
            self._dev_f1[name] = score_exact_matches(comparisons, pipeline.entity_types).f1
            log_progress(f"F1 on {name}: {self._dev_f1[name]:.1f}")
            all_comparisons += comparisons
        return fit_calibration(all_comparisons)


def _format_model_card(manifest: Manifest, types: Sequence[str], dev_f1: Mapping[str, float]) -> str:
    """Return Markdown with the model's types, its dev scores and the provenance of all its training data."""
    components_by_dataset: dict[str, list[str]] = {}
    provenance: dict[str, DatasetProvenance] = {}
    for component_name, component in manifest.parts.items():
        provenance |= component.sources
        for name in component.sources:
            components_by_dataset.setdefault(name, []).append(component_name)
    lines = [
        f"# {manifest.name}",
        "",
        f"A mentionflow model for the language `{manifest.language}`. Load it by passing this directory to `--model`.",
        "",
        f"Its NER engine is `{manifest.parts['ner'].engine}`, with the types {', '.join(types)}.",
        *(f"F1 on the dev set {name} is {f1:.1f}." for name, f1 in dev_f1.items()),
        "",
        "## Training data",
        "",
        "| dataset | components | origin | licence, as stated |",
        "| --- | --- | --- | --- |",
        *(
            f"| {name} | {', '.join(components_by_dataset[name])} | {entry.origin} | {entry.licence} |"
            for name, entry in provenance.items()
        ),
    ]
    return "\n".join(lines) + "\n"
