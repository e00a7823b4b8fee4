"""Recipes: TOML files that configure the data and hyperparameters of a model. See docs/training.md."""

import glob
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mentionflow.errors import SettingsError, format_validation_error
from mentionflow.ml.model import Engine, Model, get_bundled_model_directory, list_bundled_languages
from mentionflow.spelling.candidates import GeneratorName
from mentionflow.text.patterns import ENGLISH_RULES, TokenRules
from mentionflow.training.corpus.readers import CorpusFormat
from mentionflow.training.corpus.text_files import read_text
from mentionflow.training.papers.feature_groups import validate_feature_groups
from mentionflow.training.papers.tagsets import Tagset

FilterCombination = Literal["TRM", "GTRM", "NON", "CTX"]

# The largest seed that scikit-learn accepts.
MAX_SEED = 2**32 - 1


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the validation context, which is the recipe file's directory."""
    return info.context / path if info.context else path


def _resolve_pattern(pattern: str, info: ValidationInfo) -> str:
    is_recipe_relative = info.context and pattern.startswith(("./", "../"))
    return str(Path(glob.escape(str(info.context)), pattern)) if is_recipe_relative else pattern


_RecipePath = Annotated[Path, AfterValidator(_resolve_path)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_PenaltyGrid = Annotated[
    list[Annotated[float, Field(ge=0, allow_inf_nan=False)]],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


class _RecipeSection(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DatasetConfig(_RecipeSection):
    """A `[datasets.NAME]` table: the files from one source, and how to read them."""

    # Glob patterns, relative to the data directory or, with ./ or ../, to the recipe file.
    files: list[Annotated[str, AfterValidator(_resolve_pattern)]]
    origin: str = ""
    licence: str = "none stated"
    # "norm" reads spelling pairs as NER data, labelling ordinary words as non-entities.
    format: CorpusFormat | Literal["norm"] | None = None
    # Keeps the lines that have this value in one of their tab-separated columns, such as a language code.
    only: str | None = None
    # A file of standoff annotations for unlabelled texts.
    standoff: _RecipePath | None = None
    # Maps each corpus label to one or more model labels. "O" means no entity.
    labels: dict[str, str | list[str]] = {}
    # Entity types that the corpus does not annotate, so that its O tags are not negative examples for them.
    unmarked: list[str] = []
    # For a gazetteer table: the columns that contain names.
    columns: list[str] = []
    # For a lowercased corpus: the datasets from which truecasing statistics are taken.
    case_from: list[str] = []


class LexiconConfig(_RecipeSection):
    """The `[lexicon]` table: the sources of word frequencies, classes and vectors."""

    texts: list[str]
    clusters: list[str] = []
    names: list[str] = []
    # Pretrained encoders. Without any, the lexicon has only frequencies, and training needs no torch.
    embeddings: list[str] = []
    # The weight of each language's list in the wordfreq package.
    wordfreq: dict[str, PositiveFloat] = {}
    size: PositiveInt = 260_000


class CodeSwitchingConfig(_RecipeSection):
    """The `[mixing]` table: the sources for token-level language identification. Codes are those of wordfreq."""

    # The secondary language, which posts mix with the model's.
    partner: str
    # Languages that could be confused with either.
    others: list[str] = Field(min_length=1)
    # Datasets of posts for each of the two languages, which contribute slang.
    texts: dict[str, list[str]] = {}


class ReplacementsConfig(_RecipeSection):
    """The `[replacements]` table: the sources of the replacement dictionary and of canonical name casing."""

    corpora: list[str] = []
    candidates: list[str] = []
    edited: list[str] = []
    # Posts from which the usual casing of names is taken.
    texts: list[str] = []
    # Words that stay lowercase inside a name.
    particles: list[str] = ["a", "and", "at", "for", "in", "of", "on", "the", "to"]


class SpellingConfig(_RecipeSection):
    """The `[spelling]` table: the data and hyperparameters of the spelling corrector."""

    # Datasets with each word's normal form, and evaluation datasets whose posts are excluded from training.
    corpora: list[str]
    hold_out: list[str] = []
    # Whether to update the base model's corrector with `corpora`. The keys below then have no effect.
    warm_start: bool = False
    # Dictionaries of pairs. They generate candidates, but are not used as labels.
    candidates: list[str] = []
    # Unlabelled posts and edited text, for unigram and bigram counts.
    texts: list[str] = []
    edited: list[str] = []
    clusters: list[str] = []
    # Gazetteers. A listed name is corrected only if `corpora` correct it.
    names: list[str] = []
    # The weight of each language's list in the wordfreq package.
    wordfreq: dict[str, PositiveFloat] = {}
    # Phonetic rules as (pattern, replacement), applied after removing accents and doubled letters.
    sounds: list[tuple[str, str]] = []
    # Words that are never produced as a correction.
    never: list[str] = []
    # The candidate generators, and the subset that also runs at inference time on out-of-vocabulary words.
    proposers: list[GeneratorName] = list(get_args(GeneratorName))
    unseen: list[GeneratorName] = ["variant", "rewrite", "sound", "edit"]
    # The numbers of words with precomputed candidates, of words that can be corrections, and of context bigrams.
    size: PositiveInt = 200_000
    standard: PositiveInt = 25_000
    word_pairs: PositiveInt = 120_000
    # The margin, in log odds, by which a correction must outscore the unchanged word.
    caution: float = 0.0

    @field_validator("sounds")
    @classmethod
    def _validate_phonetic_rules(cls, rules: list[tuple[str, str]]) -> list[tuple[str, str]]:
        for pattern, replacement in rules:
            try:
                if re.compile(pattern, re.MULTILINE).sub(replacement, "a\n\nb").count("\n") != 2:
                    raise ValueError(f"the rule for {pattern!r} must not match or insert a newline")
            except re.error as error:
                raise ValueError(f"invalid regular expression {pattern!r}: {error}") from error
        return rules


class CrfConfig(_RecipeSection):
    """A `[pos.crf]` or `[ner.crf]` table: the CRF's features and hyperparameters."""

    features: Annotated[list[str], AfterValidator(validate_feature_groups)] = ["standard", "pos"]
    # The datasets from which each feature table is built.
    sources: dict[Literal["brown", "names", "ngrams", "treebank", "word2vec", "wordnet"], list[str]] = {}
    # Several values start a grid search on a validation split of the training data.
    l1: _PenaltyGrid = [0.1]
    l2: _PenaltyGrid = [0.3]
    iterations: PositiveInt = 100
    # Whether the corpora in `mix` use only word and POS unigram features.
    reduced: bool = False
    # Whether to detect entity spans first and classify them with a second model.
    two_steps: bool = False


class TaggerConfig(_RecipeSection):
    """The keys that `[pos]` and `[ner]` share."""

    # The sampling weight of each corpus, in passes per epoch.
    corpora: dict[str, PositiveFloat] = Field(min_length=1)
    # Out-of-domain corpora, each with its number of examples per example of `corpora`.
    mix: dict[str, PositiveFloat] = {}
    crf: CrfConfig = CrfConfig()

    @model_validator(mode="after")
    def _validate_training_scheme(self) -> Self:
        if duplicates := self.corpora.keys() & self.mix.keys():
            raise ValueError(f"dataset {min(duplicates)} is in both corpora and mix")
        if self.crf.reduced and not self.mix:
            raise ValueError("crf.reduced requires at least one dataset in mix")
        if self.crf.two_steps and isinstance(self, PosConfig):
            raise ValueError("crf.two_steps is valid only in [ner]")
        return self


class PosConfig(TaggerConfig):
    """The `[pos]` table: the POS tagger."""

    # Whether to tag the spelling corrector's normal forms. This helps only on very noisy text.
    normalized: bool = False


class AugmentationConfig(_RecipeSection):
    """The `[ner.augment]` table: the fractions of examples that are lowercased, uppercased or get other names."""

    lower: _Fraction = 0.12
    upper: _Fraction = 0.03
    swap: _Fraction = 0.0
    # The gazetteers from which `swap` draws.
    names: list[str] = []


class CnnConfig(_RecipeSection):
    """The `[ner.neural]` table: the CNN's architecture and hyperparameters."""

    width: PositiveInt = 96
    # The number of a token's channels that each adjacent token reads.
    shared: PositiveInt = 32
    layers: PositiveInt = 3
    epochs: PositiveInt = 12
    learning_rate: PositiveFloat = 0.003
    dropout: float = Field(default=0.15, ge=0, lt=1)
    # Added to the logit of O after training. A negative value trades precision for recall.
    outside_bias: float = 0.0

    @model_validator(mode="after")
    def _validate_widths(self) -> Self:
        if self.shared > self.width:
            raise ValueError(f"shared ({self.shared}) must not exceed width ({self.width})")
        return self


class TransformerConfig(_RecipeSection):
    """The `[ner.transformer]` table: the pretrained encoder and its fine-tuning hyperparameters."""

    encoder: str = "distilbert/distilroberta-base"
    epochs: PositiveInt = 3
    learning_rate: PositiveFloat = 5e-5
    batch_size: PositiveInt = 16
    frozen_layers: NonNegativeInt = 0


class DistillationConfig(_RecipeSection):
    """The `[ner.distil]` table: a teacher model and the unlabelled data that it labels."""

    teacher: _RecipePath
    # The number of posts to sample from each dataset.
    texts: dict[str, PositiveInt]
    # Labelled datasets, whose posts are not sampled.
    skip: list[str] = []


class NerConfig(TaggerConfig):
    """The `[ner]` table: the entity recognizer."""

    engine: Engine = "neural"
    types: list[str] = []
    # A label map for this model, applied after each dataset's `labels`.
    fold: dict[str, str | list[str]] = {}
    dev: list[str] = []
    augment: AugmentationConfig = AugmentationConfig()
    neural: CnnConfig = CnnConfig()
    transformer: TransformerConfig = TransformerConfig()
    distil: DistillationConfig | None = None
    # The FS-NER filter combination, for the engine `filters`.
    combination: FilterCombination = "GTRM"
    # Whether to initialize from the base model's weights, if it has the same engine.
    warm_start: bool = False


class ExperimentConfig(_RecipeSection):
    """The `[experiment]` table: a test dataset or, without one, cross-validation over the first corpus."""

    test: str | None = None
    folds: int = Field(default=5, ge=2)
    tagset: Tagset = "universal"


class Recipe(_RecipeSection):
    """A complete training configuration. Components without a table are copied from the base model."""

    name: str | None = None
    language: str = Field(default="en", pattern="^[a-z]{2}$")
    seed: int = Field(default=1, ge=0, le=MAX_SEED)
    # The base model's directory. By default, the bundled model for `language`.
    base: _RecipePath | None = None
    datasets: dict[str, DatasetConfig] = {}
    # Datasets whose texts are excluded from all training data.
    hold_out: list[str] = []
    # The licence of each pretrained model, for the model card.
    model_licences: dict[str, str] = {}
    tokens: TokenRules | None = None
    lexicon: LexiconConfig | None = None
    replacements: ReplacementsConfig | None = None
    spelling: SpellingConfig | None = None
    pos: PosConfig | None = None
    ner: NerConfig | None = None
    mixing: CodeSwitchingConfig | None = None
    experiment: ExperimentConfig = ExperimentConfig()

    @property
    def has_base(self) -> bool:
        """Whether `base` is set or a bundled model exists for `language`."""
        return self.base is not None or self.language in list_bundled_languages()

    def load_base_model(self) -> Model:
        """Load the base model. Its language must be the default one unless the recipe sets `language`."""
        model = Model(self.base or get_bundled_model_directory(self.language))
        if (language := model.manifest.language) != self.language and "language" not in self.model_fields_set:
            raise SettingsError(
                f'{model.directory} is a model for {language}. Add language = "{language}" to the recipe.'
            )
        return model

    def validate_engine_options(self) -> None:
        """Reject options that the NER engine does not support. Call this after flags have overridden the engine."""
        if not (ner := self.ner):
            return
        if ner.engine != "crf" and (options := {"features", "reduced", "two_steps"} & ner.crf.model_fields_set):
            raise SettingsError(f"ner.crf.{min(options)} requires engine crf, but the engine is {ner.engine}.")
        if ner.distil and ner.engine != "neural":
            raise SettingsError(f"ner.distil requires engine neural, but the engine is {ner.engine}.")

    def resolve_token_rules(self) -> TokenRules:
        """Return the tokenizer rules of the recipe, else of the base model, else the language's default."""
        if self.tokens:
            return self.tokens
        if self.has_base:
            return self.load_base_model().manifest.tokens
        return ENGLISH_RULES if self.language == "en" else TokenRules()


class _RecipeReferences(BaseModel):
    """The keys that refer to other files and tables, which are resolved before the recipe is validated."""

    include: Path | None = None
    datasets: dict[str, dict[str, Any]] = {}


def contains_recipe(paths: Sequence[Path]) -> bool:
    """Return whether any of `paths` is a TOML file."""
    return any(path.suffix.lower() == ".toml" for path in paths)


def read_recipe(path: Path, include_stack: Sequence[Path] = ()) -> Recipe:
    """Read a recipe and the files that it includes. Relative paths resolve against the file that contains them.

    Args:
        path: The TOML file.
        include_stack: The files that include this one, for cycle detection.

    Raises:
        InputFileError: A file is unreadable.
        SettingsError: A file is invalid, or the includes form a cycle.
    """
    if (resolved_path := path.resolve()) in include_stack:
        raise SettingsError(f"{path} includes itself.")
    with translate_recipe_errors(path):
        table = tomllib.loads(read_text(path))
        references = _RecipeReferences.model_validate(table)
        included = Recipe()
        if references.include:
            included = read_recipe(path.parent / references.include, [*include_stack, resolved_path])
        values = {key: getattr(included, key) for key in included.model_fields_set} | table
        values.pop("include", None)
        values["datasets"] = merge_datasets(path, references.datasets, included.datasets)
        return Recipe.model_validate(values, context=path.parent.resolve())


@contextmanager
def translate_recipe_errors(path: Path) -> Iterator[None]:
    """Convert a TOML or validation error to a `SettingsError` that names `path`."""
    try:
        yield
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: {error}") from error
    except ValidationError as error:
        raise SettingsError(f"{path}: {format_validation_error(error)}") from error


def merge_datasets(path: Path, local: dict[str, dict[str, Any]], included: dict[str, DatasetConfig]) -> dict[str, Any]:
    """Add `local` to `included`. A dataset with `like` inherits the keys of that earlier dataset."""
    tables = {name: dataset.model_dump() for name, dataset in included.items()}
    for name, table in local.items():
        if "like" in table and str(table["like"]) not in tables:
            raise SettingsError(f"{path}: datasets.{name}.like: dataset {table['like']!r} is not defined before it")
        tables[name] = tables[table.pop("like")] | table if "like" in table else table
    return tables
