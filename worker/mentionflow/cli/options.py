"""Generates command-line flags from the settings, so that each is declared once, and parses TIME arguments."""

import functools
import inspect
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from mentionflow.errors import MentionflowError
from mentionflow.io.dates import is_ambiguous_date, parse_date
from mentionflow.settings import EnrichmentSettings, Settings, get_variable_name

CONNECTION = (
    "bootstrap_servers",
    "security_protocol",
    "sasl_mechanism",
    "sasl_username",
    "sasl_password",
    "ssl_ca_location",
    "ssl_certificate_location",
    "ssl_key_location",
    "ssl_key_password",
)
TOPICS = (
    "namespace",
    "input_topic",
    "output_topic",
    "filtered_topic",
    "dead_letter_topic",
    "catalog_topic",
    "feedback_topic",
    "create_topics",
    "partitions",
)
WORKER = ("consumer_group", "session_timeout_ms", "auto_offset_reset", "live_page", "live_page_token", "processes")
MONITORING = ("http_host", "http_port", "log_format", "stall_seconds")
INPUT = ("format", "fields")
SEARCH = (
    "opensearch_url",
    "opensearch_username",
    "opensearch_password",
    "opensearch_ca_location",
    "index",
    "index_group",
)
ENRICHMENT = (
    "languages",
    "model",
    "catalog",
    "corrections",
    "accurate",
    "accurate_labels",
    "accurate_below",
    "stages",
)

_PANELS = {
    "Connection": CONNECTION,
    "Topics": TOPICS,
    "Worker": WORKER,
    "Monitoring": MONITORING,
    "Input": INPUT,
    "Search": SEARCH,
    "Enrichment": ENRICHMENT,
}

type Command = Callable[..., None]

TIME_HELP = "A date, a time such as 2026-05-01T09:30+02:00 (UTC without a zone), or an age such as 30m, 12h, 7d or 4w."

_AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_MIN_TIME = datetime(1970, 1, 1, tzinfo=UTC)


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each named setting, and passes the result as `settings`.

    A command that names only enrichment settings receives an `EnrichmentSettings`, and so reads no Kafka or
    OpenSearch variable. Any other receives a `Settings`. Secrets are masked in the command's `MentionflowError`.

    Example:
        @with_settings(*CONNECTION, "namespace", "input_topic")
        def send(file: Path, settings: Settings) -> None: ...
    """
    settings_class = EnrichmentSettings if EnrichmentSettings.model_fields.keys() >= set(names) else Settings

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {name: value for name in names if (value := arguments.pop(name)) is not None}
            settings = settings_class(**values)
            try:
                command(**arguments, settings=settings)
            except MentionflowError as error:
                if (message := settings.mask_secrets(str(error))) != str(error):
                    raise MentionflowError(message) from None
                raise

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "settings"
        ]
        parameters += map(_create_flag, names)
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def parse_time(text: str) -> datetime:
    """Parse an absolute date, or an age relative to the current time.

    Raises:
        typer.BadParameter: `text` is invalid or ambiguous.
    """
    now = datetime.now(UTC)
    if match := re.fullmatch(r"(\d{1,8})([smhdw])", text):
        return now - min(timedelta(**{_AGE_UNITS[match[2]]: int(match[1])}), now - _MIN_TIME)
    if date := parse_date(text, min_year=_MIN_TIME.year):
        return date
    if is_ambiguous_date(text):
        raise typer.BadParameter(f"ambiguous date {text!r}: its field order is unknown. Write it as YYYY-MM-DD.")
    raise typer.BadParameter(f"invalid time {text!r}. {TIME_HELP}")


def _create_flag(name: str) -> inspect.Parameter:
    """Create an option that defaults to None, because the settings class parses values and has the defaults."""
    field = Settings.model_fields[name]
    default = None if field.default_factory else field.default
    if is_boolean := field.annotation is bool:
        default = "on" if default else "off"
    elif isinstance(default, tuple):
        default = ",".join(default) or None
    option = typer.Option(
        help=field.description if default is None else f"{field.description} Default: {default}.",
        envvar=get_variable_name(name),
        metavar=None if is_boolean else "VALUE",
        show_default=False,
        rich_help_panel=next(title for title, members in _PANELS.items() if name in members),
    )
    annotation = Annotated[bool | None, option] if is_boolean else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
