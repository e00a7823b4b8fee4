"""A model directory: a manifest, a model card, and the files of each component. See docs/models.md for the format."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import orjson
import xxhash
from pydantic import BaseModel, ValidationError

from mentionflow.errors import ModelError, SettingsError, format_validation_error, require_torch
from mentionflow.lang.code_switching import CodeSwitchingModel
from mentionflow.ml.cnn import CnnTagger
from mentionflow.ml.crf import CrfTagger
from mentionflow.ml.decoding import Tagger
from mentionflow.ml.features import FeatureColumns, FeatureExtractor
from mentionflow.ml.lexicon import Lexicon, Normalizer
from mentionflow.ml.ner import Calibration, EntityRecognizer
from mentionflow.ml.weights import Weights
from mentionflow.spelling.corrector import SpellingCorrector
from mentionflow.text.patterns import ENGLISH_RULES, TokenRules
from mentionflow.text.tokenizer import Tokenizer, get_tokenizer

if TYPE_CHECKING:
    from mentionflow.ml.papers.features import HashedTable

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "model.json"
_BUNDLED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models"

# Not a `type` statement, because Typer reads the choices of `--engine` from it.
Engine = Literal["crf", "neural", "transformer", "filters"]
type ComponentName = Literal["lexicon", "replacements", "pos", "ner", "mixing", "spelling"]


class DatasetProvenance(BaseModel):
    """The origin and license of a training dataset."""

    origin: str
    licence: str


class Component(BaseModel):
    """A component's entry in the manifest.

    Attributes:
        files: The checksum of each file, by its path relative to the model directory.
        sources: The datasets that the component was trained on, by name.
        engine: The implementation of a tagger.
        calibration: The slope and intercept of the entity recognizer's `Calibration`.
        normalized: Whether the part-of-speech tagger takes corrected norms instead of the original words.
    """

    files: dict[str, str]
    sources: dict[str, DatasetProvenance]
    engine: Engine | None = None
    calibration: tuple[float, float] = Calibration()
    normalized: bool = False


class Manifest(BaseModel):
    """The contents of `model.json`. The field names are the file's keys."""

    format: int = FORMAT_VERSION
    name: str
    language: str
    tokens: TokenRules = ENGLISH_RULES
    parts: dict[ComponentName, Component]


def compute_checksum(path: Path) -> str:
    """Return a file's checksum as the manifest stores it."""
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def list_bundled_languages() -> list[str]:
    """Return the sorted codes of the languages that the package has a model for."""
    return sorted(path.parent.name for path in _BUNDLED_MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILE_NAME}"))


def get_bundled_model_directory(language: str) -> Path:
    """Return the directory of the package's model for `language`.

    Raises:
        SettingsError: The package has no model for `language`.
    """
    if language not in (languages := list_bundled_languages()):
        raise SettingsError(
            f"There is no model for the language {language!r}. There are models for: {', '.join(languages)}."
        )
    return _BUNDLED_MODELS_DIRECTORY / language


class Model:
    """One language's model.

    Each component is loaded on first access, so a partly trained model can serve the components that it has. That
    access raises `ModelError` if a required component is absent, or if a file is missing or corrupt.

    Args:
        directory: The model directory.
        manifest: Used instead of the directory's `model.json`, which does not exist yet during training.

    Raises:
        ModelError: `model.json` is unreadable, is invalid, or has a newer format version.
    """

    def __init__(self, directory: Path, manifest: Manifest | None = None) -> None:
        self.directory = directory
        self.manifest = manifest or _read_manifest(directory / MANIFEST_FILE_NAME)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer for the manifest's rules."""
        return get_tokenizer(self.manifest.tokens)

    @cached_property
    def lexicon(self) -> Lexicon:
        """The word vectors, classes and frequencies."""
        return Lexicon(self.load_weights("lexicon"))

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        """The feature extractor that the taggers share."""
        (path,) = self.get_verified_files("replacements")
        return FeatureExtractor(self.lexicon, Normalizer(self.lexicon, **orjson.loads(path.read_bytes())))

    @cached_property
    def pos(self) -> Tagger:
        """The part-of-speech tagger."""
        return self._load_tagger("pos")

    @cached_property
    def ner(self) -> EntityRecognizer:
        """The entity recognizer."""
        return EntityRecognizer(self._load_tagger("ner"), Calibration(*self.get_component("ner").calibration))

    @cached_property
    def code_switching(self) -> CodeSwitchingModel | None:
        """The code-switching model, or None if the model was trained without one."""
        return CodeSwitchingModel(self.load_weights("mixing")) if "mixing" in self.manifest.parts else None

    @cached_property
    def spelling_corrector(self) -> SpellingCorrector | None:
        """The spelling corrector, or None if the model has none. The `Normalizer`'s norms are then final."""
        return SpellingCorrector(self.load_weights("spelling")) if "spelling" in self.manifest.parts else None

    def create_feature_columns(self, tables: Mapping[str, HashedTable]) -> FeatureColumns:
        """Combine the model's resources with the lookup tables of a CRF's optional feature groups."""
        return FeatureColumns(self.feature_extractor, self.manifest.language, self.code_switching, tables)

    def has_slow_tagger(self, name: Literal["pos", "ner"]) -> bool:
        """Return whether the tagger of the component `name` may take seconds per batch."""
        return (self.pos if name == "pos" else self.ner.tagger).is_slow

    def get_component(self, name: ComponentName) -> Component:
        """Return a component's entry in the manifest.

        Raises:
            ModelError: The manifest has no such component.
        """
        if name not in self.manifest.parts:
            raise ModelError(
                f'{self.directory / MANIFEST_FILE_NAME} has no "{name}" component in "parts". '
                "Copy the model directory again, or retrain the model."
            )
        return self.manifest.parts[name]

    def get_verified_files(self, name: ComponentName) -> list[Path]:
        """Verify the checksums of a component's files, and return their paths.

        Raises:
            ModelError: A file is missing, or its checksum differs from the manifest's.
        """
        checksums = {self.directory / file: checksum for file, checksum in self.get_component(name).files.items()}
        for path, expected_checksum in checksums.items():
            if not path.is_file() or compute_checksum(path) != expected_checksum:
                problem = f"damaged: its checksum does not match {MANIFEST_FILE_NAME}" if path.is_file() else "missing"
                raise ModelError(f"{path} is {problem}. Copy the model directory again, or retrain the model.")
        return list(checksums)

    def load_weights(self, name: ComponentName) -> Weights:
        """Verify and load the weights of a component that has one file."""
        (path,) = self.get_verified_files(name)
        return Weights.load(path)

    def _load_tagger(self, name: ComponentName) -> Tagger:
        match self.get_component(name).engine:
            case "neural":
                return CnnTagger(self.load_weights(name), self.feature_extractor)
            case "filters":
                from mentionflow.ml.papers.taggers import CountTagger

                return CountTagger(self.load_weights(name), self.feature_extractor)
            case "transformer":
                with require_torch("A transformer model"):
                    from mentionflow.ml.transformer import TransformerTagger
                return TransformerTagger(str(self.get_verified_files(name)[0].parent), {})
            case _:
                weights, tables = self.load_weights(name), {}
                if "tables" in weights.header:
                    from mentionflow.ml.papers.features import read_tables

                    tables = read_tables(weights)
                return create_crf_tagger(weights, self.create_feature_columns(tables))


def create_crf_tagger(weights: Weights, columns: FeatureColumns) -> Tagger:
    """Create the tagger for a CRF's weights: a `TwoStepTagger` if it was trained in two steps, else a `CrfTagger`."""
    tagger = CrfTagger(weights, columns)
    if weights.header.get("two_steps"):
        from mentionflow.ml.papers.taggers import TwoStepTagger

        return TwoStepTagger(tagger)
    return tagger


def _read_manifest(path: Path) -> Manifest:
    try:
        content = orjson.loads(path.read_bytes())
        if isinstance(content, dict) and isinstance(version := content.get("format"), int) and version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format {version}, but this release reads format {FORMAT_VERSION}. Upgrade mentionflow."
            )
        return Manifest.model_validate(content)
    except OSError as error:
        raise ModelError(f"{path.parent} is not a model directory: cannot read {path}: {error.strerror}.") from error
    except orjson.JSONDecodeError as error:
        raise ModelError(f"{path}, line {error.lineno}: invalid JSON: {error.msg}.") from error
    except ValidationError as error:
        raise ModelError(f"{path} is damaged: {format_validation_error(error)}.") from error
