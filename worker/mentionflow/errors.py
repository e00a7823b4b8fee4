"""The exception hierarchy. Every message is written for the user.

MentionflowError
├── SettingsError
├── ModelError
├── InputFileError
├── InvalidMention
├── StageError
│   └── FatalStageError
├── KafkaClientError
└── OpenSearchError
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class MentionflowError(Exception):
    """Base class of the package's errors.

    The message names the value, the cause and, where there is one, the remedy. Commands print it without a traceback.
    """


class SettingsError(MentionflowError, ValueError):
    """A setting, flag or recipe key is invalid, conflicts with another, or requires an extra that is not installed."""


class ModelError(MentionflowError):
    """A model is missing, corrupt or incompatible with this version."""


class InputFileError(MentionflowError):
    """A file of mentions, a catalog, a corrections file or a corpus cannot be read or parsed."""


class InvalidMention(MentionflowError):  # noqa: N818 (the name is public API)
    """One record cannot be enriched. Other records are unaffected.

    Attributes:
        cause: One of a few fixed codes, such as `missing-id`, and therefore safe as a metric label.
        message: The description, which `str(error)` also returns.
    """

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message

    def __str__(self) -> str:
        return self.message


class StageError(MentionflowError):
    """A pipeline stage cannot be loaded, is declared incorrectly, or breaks the `Stage` contract."""


class FatalStageError(StageError):
    """A stage fails systematically, so the failure is not attributed to any record and processing stops."""


class KafkaClientError(MentionflowError):
    """Kafka is unreachable or rejects a request, or a topic's configuration is unusable."""


class OpenSearchError(MentionflowError):
    """OpenSearch is unreachable or rejects a request, or the index's configuration is unusable."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap an import that needs an optional dependency.

    Args:
        extra: The name of the package extra that provides the dependency.
        feature: The flag or feature that needs it, for the error message.

    Raises:
        SettingsError: The import failed. The message has the install command.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise SettingsError(f'{feature} needs {error.name}. In the checkout, run: pip install ".[{extra}]"') from error


def require_torch(feature: str) -> AbstractContextManager[None]:
    """Wrap an import that needs the `torch` extra. See `require_extra`."""
    return require_extra("torch", feature)


def format_validation_error(error: "ValidationError") -> str:
    """Return all of a pydantic error's problems on one line, each as `location: message`."""
    return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
