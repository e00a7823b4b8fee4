"""The `normalize` stage: routes texts to their language's model and tokenizes them."""

from itertools import pairwise

from mentionflow.batch import Batch, LanguageBatch, LanguagePrediction
from mentionflow.lang.code_switching import CodeSwitchingModel
from mentionflow.lang.registry import ModelRegistry
from mentionflow.ml.model import Model
from mentionflow.pipeline.language import UNDETERMINED_CODE, CodeSwitchedPrediction
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.text.vocabulary import Vocabulary

# Code-switched mentions get their own language batch, because the same title may also occur in a monolingual mention.
type _Route = tuple[Model | None, CodeSwitchingModel | None]


class TokenizationStage(BuiltinStage):
    """Groups the distinct texts by model, and splits them into tokens, each with a kind and a preliminary norm."""

    name = "normalize"
    requires = ("language",)
    assigns = ("tokens",)

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._vocabularies = {model: _create_vocabulary(model) for model in (*registry.models.values(), None)}

    def process_batch(self, batch: Batch) -> None:
        """Create the language batches."""
        groups: dict[_Route, tuple[int, dict[str, int]]] = {}
        batch.language_batch_indices = []
        for mention, language in zip(batch.mentions, batch.languages, strict=True):
            if language.is_accepted:
                route = self._get_route(language)
                index, text_indices = groups.get(route) or groups.setdefault(route, (len(groups), {}))
                batch.language_batch_indices.append(index)
                for text in mention.fields.values():
                    text_indices.setdefault(text, len(text_indices))
            else:
                batch.language_batch_indices.append(None)
        batch.language_batches = [
            self._tokenize_texts(*route, text_indices) for route, (_, text_indices) in groups.items()
        ]

    def _get_route(self, language: LanguagePrediction) -> _Route:
        models = self._registry.models
        if isinstance(language, CodeSwitchedPrediction):
            # The primary language's model is trained on code-switched posts.
            code_switching = language.code_switching
            return models.get(code_switching.primary_language) or models[
                code_switching.secondary_language
            ], code_switching
        requires_language_model = self._registry.keep_all_languages and language.code != UNDETERMINED_CODE
        return models.get(language.code, None if requires_language_model else self._registry.default_model), None

    def _tokenize_texts(
        self, model: Model | None, code_switching: CodeSwitchingModel | None, text_indices: dict[str, int]
    ) -> LanguageBatch:
        if self._vocabularies[model].is_full:
            self._vocabularies[model] = self._vocabularies[model].rotate()
        tokens = self._vocabularies[model].tokenize(list(text_indices))
        language_batch = LanguageBatch(model, text_indices, tokens)
        if code_switching:
            sequences = (tokens.tokens[start:end] for start, end in pairwise(tokens.offsets.tolist()))
            language_batch.token_languages = dict(enumerate(map(code_switching.predict_token_languages, sequences)))
        return language_batch


def _create_vocabulary(model: Model | None) -> Vocabulary:
    return Vocabulary(model.feature_extractor.normalizer.get_norm, model.tokenizer) if model else Vocabulary()
