"""The models of the enabled languages."""

from collections.abc import Collection, Iterable

from mentionflow.errors import SettingsError
from mentionflow.lang.code_switching import CodeSwitchingModel
from mentionflow.ml.model import Model, get_bundled_model_directory, list_bundled_languages
from mentionflow.settings import ALL_LANGUAGES, EnrichmentSettings


class ModelRegistry:
    """Maps each language of `settings.languages` to its model.

    Args:
        settings: Its `languages` and `model` are used.
        custom_model: Replaces the bundled model of its language. By default it is loaded from `settings.model`, if set.

    Attributes:
        models: The models by language code, in the order of `settings.languages`.
        default_model: The first model. It processes the mentions whose language is undetermined.
        keep_all_languages: Whether mentions in a language without a model are kept instead of filtered.

    Raises:
        SettingsError: An enabled language has no model, or the custom model's language is not enabled.
        ModelError: A model's manifest cannot be read.
    """

    def __init__(self, settings: EnrichmentSettings, custom_model: Model | None = None) -> None:
        custom_model = custom_model or (Model(settings.model) if settings.model else None)
        custom_models = {custom_model.manifest.language: custom_model} if custom_model else {}
        self.keep_all_languages = ALL_LANGUAGES in settings.languages
        languages = [language for language in settings.languages if language != ALL_LANGUAGES]
        if self.keep_all_languages:
            languages += [*custom_models, *list_bundled_languages()]
        if custom_model and (language := custom_model.manifest.language) not in languages:
            raise SettingsError(
                f"{custom_model.directory} is a model for {language}, which is not enabled. "
                f"Add {language} to --languages, or omit --model."
            )
        self.models = {
            language: custom_models.get(language) or Model(get_bundled_model_directory(language))
            for language in dict.fromkeys(languages)
        }
        self.default_model = next(iter(self.models.values()))


def load_code_switching_models(
    languages: Collection[str], custom_models: Iterable[Model] = ()
) -> list[CodeSwitchingModel]:
    """Load the code-switching models that include one of `languages`.

    One may belong to the model of a disabled language. No other component of that model is loaded.

    Args:
        languages: The codes of the enabled languages.
        custom_models: Models that replace the bundled model of their language.
    """
    models = {language: Model(get_bundled_model_directory(language)) for language in list_bundled_languages()}
    models |= {model.manifest.language: model for model in custom_models}
    return [
        code_switching
        for model in models.values()
        if (code_switching := model.code_switching) and any(code in languages for code in code_switching.languages)
    ]
