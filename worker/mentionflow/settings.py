"""Typed settings. Each is a keyword argument, a MENTIONFLOW_* environment variable and a command-line flag."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from mentionflow.errors import SettingsError

ENV_PREFIX = "MENTIONFLOW_"
ALL_LANGUAGES = "all"
MIN_TOKEN_LENGTH = 16

_MASK = "***"
_SECURITY_PREFIXES = ("security_", "sasl_", "ssl_")
_OTHER_SECURITY_SETTINGS = ("opensearch_username", "opensearch_password", "opensearch_ca_location", "live_page_token")
# High enough to pass the variables that Kubernetes injects for a Service, such as MENTIONFLOW_OPENSEARCH_PORT.
_MIN_TYPO_SIMILARITY = 0.85


def get_variable_name(setting_name: str) -> str:
    """Return the environment variable of a setting, such as `MENTIONFLOW_INPUT_TOPIC`."""
    return ENV_PREFIX + setting_name.upper()


def _get_flag_name(setting_name: str) -> str:
    return f"--{setting_name.replace('_', '-')}"


def _mask_userinfo(urls: str) -> str:
    """Mask up to the last `@`, because a password that is not percent-encoded may contain any delimiter."""
    return re.sub(r"^(https?://)?.*@", rf"\1{_MASK}@", urls, flags=re.DOTALL)


class _UrlList(str):
    """Comma-separated URLs whose `repr` omits the credentials."""

    def __repr__(self) -> str:
        return repr(_mask_userinfo(self[:]))


def _validate_kafka_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
        raise ValueError(f"invalid Kafka name {name!r}: expected 1-249 characters of [A-Za-z0-9._-]")
    return name


def _convert_to_upper(value: object) -> object:
    """Accept either case, as librdkafka does."""
    return value.upper() if isinstance(value, str) else value


def _convert_to_lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _split_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _create_namespaced_field(suffix: str, description: str) -> Any:
    return Field(
        default_factory=lambda validated: f"{validated.get('namespace')}.{suffix}",
        description=f"{description} Default: NAMESPACE.{suffix}.",
    )


def _format_error(error: ValidationError) -> str:
    """Describe only the first problem: later ones tend to follow from it, as topic names do from the namespace."""
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        available = Settings if error.title == Settings.__name__ else EnrichmentSettings
        return f"unknown setting {name!r}. Available settings: {', '.join(available.model_fields)}"
    return f"{_get_flag_name(name)} ({get_variable_name(name)}): {reason}"


KafkaName = Annotated[str, AfterValidator(_validate_kafka_name)]
StringList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_list)]
UrlList = Annotated[str, AfterValidator(_UrlList), PlainSerializer(_mask_userinfo, when_used="json")]
SecurityProtocol = Annotated[
    Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"], BeforeValidator(_convert_to_upper)
]
SaslMechanism = Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], BeforeValidator(_convert_to_upper)]
InputFormat = Annotated[
    Literal["mentionflow", "twitter", "mastodon", "bluesky", "reddit"], BeforeValidator(_convert_to_lower)
]


class EnrichmentSettings(BaseSettings):
    """The settings of input decoding and of the pipeline. No Kafka, OpenSearch or HTTP variable is read.

    Arguments take precedence over environment variables, and those over defaults. Instances are immutable.

    Raises:
        SettingsError: A value is invalid, two values conflict, or an argument is not a setting.
    """

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    format: InputFormat = Field(
        default="mentionflow", description="The input format: mentionflow, twitter, mastodon, bluesky or reddit."
    )
    fields: str | None = Field(
        default=None, description="A mapping of mention fields to input paths, such as id=post.id,content=post.body."
    )
    # The factory keeps --help from showing 1 as the default of every command.
    processes: int = Field(
        default_factory=lambda: 1,
        gt=0,
        description="The number of processes. Default: 1 for run, all cores for enrich.",
    )

    languages: StringList = Field(
        default=("en",), description="The languages to enrich, as ISO 639-1 codes such as en,nl, or all."
    )
    model: Path | None = Field(default=None, description="A model directory to load instead of the bundled model.")
    catalog: Path | None = Field(default=None, description="A CSV or JSON Lines catalog of entities to link.")
    corrections: Path | None = Field(default=None, description="A JSON Lines file of corrections to apply.")
    accurate: str | None = Field(
        default=None,
        description="A Hugging Face token-classification model, by name or directory, for low-confidence mentions.",
    )
    accurate_labels: str | None = Field(
        default=None, description="A mapping of that model's labels to entity types, such as ORG=company,MISC=other."
    )
    accurate_below: float = Field(
        default=0.5, ge=0, le=1, description="The confidence threshold below which a mention goes to that model."
    )
    stages: StringList = Field(
        default=(), description="Custom stages to run after the built-in ones, as MODULE:CLASS,MODULE:CLASS."
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingsError(_format_error(error)) from None

    @classmethod
    def from_settings(cls, settings: EnrichmentSettings | None = None, /, **overrides: Any) -> Self:
        """Return validated settings of this class, from the explicitly set values of `settings` and `overrides`.

        Settings that this class does not declare, such as Kafka's, are dropped from both, so that one configuration
        can serve a worker and an `Enricher`.
        """
        values = {name: getattr(settings, name) for name in settings.model_fields_set} if settings else {}
        unused_names = Settings.model_fields.keys() - cls.model_fields.keys()
        return cls(**{name: value for name, value in (values | overrides).items() if name not in unused_names})

    def mask_secrets(self, text: str) -> str:
        """Return `text` with each password and token of these settings replaced by `***`."""
        secrets = [value.get_secret_value() for _, value in self if isinstance(value, SecretStr)]
        for _, value in self:
            if isinstance(value, _UrlList):
                passwords = re.findall(r"://[^:/@,]*:([^,]*)@", value)
                secrets += [*passwords, *map(unquote, passwords)]
        secrets += [repr(secret)[1:-1] for secret in secrets]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, _MASK)
        return text

    @field_validator("languages")
    @classmethod
    def _validate_languages(cls, codes: tuple[str, ...]) -> tuple[str, ...]:
        if not codes:
            raise ValueError(f"expected at least 1 language code, or {ALL_LANGUAGES}")
        for code in codes:
            if not re.fullmatch(f"[a-z]{{2}}|{ALL_LANGUAGES}", code.lower()):
                raise ValueError(f"{code!r} is not a two-letter ISO 639-1 code, such as en or nl")
        return tuple(dict.fromkeys(code.lower() for code in codes))


class Settings(EnrichmentSettings):
    """All settings: those of enrichment, Kafka, OpenSearch and the HTTP server. Kafka's follow librdkafka's names.

    Raises:
        SettingsError: A value is invalid, two values conflict, or a security setting would have no effect.
    """

    bootstrap_servers: str = Field(
        default="localhost:9092", min_length=1, description="The Kafka brokers, as HOST:PORT,HOST:PORT."
    )
    security_protocol: SecurityProtocol = Field(
        default="PLAINTEXT", description="PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL."
    )
    sasl_mechanism: SaslMechanism = Field(default="PLAIN", description="PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.")
    sasl_username: str | None = Field(default=None, description="The SASL username.")
    sasl_password: SecretStr | None = Field(
        default=None, description="The SASL password. Prefer the variable: flags are visible in the process list."
    )
    ssl_ca_location: Path | None = Field(
        default=None, description="A PEM file of CA certificates to trust instead of the system's."
    )
    ssl_certificate_location: Path | None = Field(
        default=None, description="A PEM file with the client certificate, for mutual TLS."
    )
    ssl_key_location: Path | None = Field(
        default=None, description="A PEM file with the client's private key, if it is not in the certificate file."
    )
    ssl_key_password: SecretStr | None = Field(
        default=None, description="The password of the private key. Prefer the variable."
    )

    namespace: KafkaName = Field(default="mentions", description="The prefix of the default group and topic names.")
    input_topic: KafkaName = _create_namespaced_field("raw", "The topic of input mentions.")
    output_topic: KafkaName = _create_namespaced_field("enriched", "The topic of enriched mentions.")
    filtered_topic: KafkaName = _create_namespaced_field("filtered", "The topic of mentions in other languages.")
    dead_letter_topic: KafkaName = _create_namespaced_field("dead-letter", "The topic of invalid records.")
    catalog_topic: KafkaName = _create_namespaced_field("catalog", "The topic of catalog changes.")
    feedback_topic: KafkaName = _create_namespaced_field("feedback", "The topic of corrections.")
    create_topics: bool = Field(default=True, description="Whether to create missing topics.")
    partitions: int = Field(default=6, gt=0, description="The partition count of a created topic.")

    consumer_group: str = _create_namespaced_field("workers", "The workers' consumer group.")
    session_timeout_ms: int = Field(
        default=45_000, gt=0, description="How long a consumer keeps its partitions without a heartbeat."
    )
    auto_offset_reset: Literal["earliest", "latest"] = Field(
        default="earliest", description="The initial offset of a new consumer group: earliest or latest."
    )

    http_host: str = Field(default="127.0.0.1", description="The bind address of /metrics, /healthz and /readyz.")
    http_port: int = Field(
        default=9464, ge=0, le=65_535, description="The port of /metrics, /healthz and /readyz (9465 for index)."
    )
    log_format: Literal["text", "json"] = Field(default="text", description="The log format: text or json.")
    stall_seconds: float = Field(
        default=120, gt=0, description="How long pending records may make no progress before /healthz fails."
    )
    live_page: bool = Field(default=False, description="Whether to serve the live page, which shows users' posts.")
    live_page_token: SecretStr | None = Field(
        default=None,
        description="The live page's access token, required unless --http-host is loopback. Prefer the variable.",
    )

    opensearch_url: UrlList = Field(default="http://localhost:9200", description="The OpenSearch nodes, as URL,URL.")
    opensearch_username: str | None = Field(default=None, description="The OpenSearch username.")
    opensearch_password: SecretStr | None = Field(
        default=None, description="The OpenSearch password. Prefer the variable."
    )
    opensearch_ca_location: Path | None = Field(
        default=None, description="A PEM file of CA certificates to trust for OpenSearch instead of the system's."
    )
    index: str = Field(
        default_factory=lambda validated: validated.get("namespace", "").lower(),
        description="The OpenSearch index. Default: NAMESPACE.",
    )
    index_group: str = _create_namespaced_field("indexers", "The indexers' consumer group.")

    @field_validator("bootstrap_servers")
    @classmethod
    def _validate_bootstrap_servers(cls, servers: str) -> str:
        """Reject `SSL://HOST` and `USER:PASSWORD@HOST`: the clients apply neither, and errors quote this setting."""
        if "://" in servers or "@" in servers:
            raise ValueError(
                "expected HOST:PORT with no protocol or credentials. Use --security-protocol and --sasl-username"
            )
        return servers

    @field_validator("live_page_token")
    @classmethod
    def _validate_live_page_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch(f"[!-~]{{{MIN_TOKEN_LENGTH},}}", token.get_secret_value()):
            raise ValueError(
                f"expected at least {MIN_TOKEN_LENGTH} printable ASCII characters and no whitespace, "
                "such as the output of `openssl rand -hex 16`"
            )
        return token

    @model_validator(mode="after")
    def _reject_unknown_security_variables(self) -> Self:
        """Reject a misspelled or unsupported security variable, which would leave a connection unprotected."""
        known = [name for name in Settings.model_fields if name.startswith(_SECURITY_PREFIXES)]
        known += _OTHER_SECURITY_SETTINGS
        for variable in os.environ:
            name = variable.upper().removeprefix(ENV_PREFIX).lower()
            if not variable.upper().startswith(ENV_PREFIX) or name in Settings.model_fields or not os.environ[variable]:
                continue
            if name.startswith(_SECURITY_PREFIXES) or get_close_matches(name, known, cutoff=_MIN_TYPO_SIMILARITY):
                closest = get_variable_name(get_close_matches(name, known, cutoff=0)[0])
                raise ValueError(f"{variable} is not a setting and would have no effect. The closest is {closest}")
        return self

    @model_validator(mode="after")
    def _reject_unused_security_settings(self) -> Self:
        protocol = self.security_protocol
        if not protocol.endswith("SSL"):
            names = ("ssl_ca_location", "ssl_certificate_location", "ssl_key_location", "ssl_key_password")
            self._reject_if_set(names, f"--security-protocol SSL or SASL_SSL, got {protocol}")
        if not self.ssl_certificate_location:
            self._reject_if_set(("ssl_key_location", "ssl_key_password"), "--ssl-certificate-location")
        if not protocol.startswith("SASL"):
            requirement = f"--security-protocol SASL_SSL or SASL_PLAINTEXT, got {protocol}"
            self._reject_if_set(("sasl_username", "sasl_password", "sasl_mechanism"), requirement)
        elif not (self.sasl_username and self.sasl_password):
            raise ValueError(f"--security-protocol {protocol} needs --sasl-username and --sasl-password")
        return self

    def _reject_if_set(self, names: tuple[str, ...], requirement: str) -> None:
        for name in names:
            if (value := getattr(self, name)) and value != Settings.model_fields[name].default:
                raise ValueError(f"{_get_flag_name(name)} needs {requirement}")

    @model_validator(mode="after")
    def _reject_duplicate_topics(self) -> Self:
        names_by_topic: dict[str, str] = {}
        for name, topic in self:
            if name.endswith("_topic") and (other_name := names_by_topic.setdefault(topic, name)) != name:
                raise ValueError(f"{_get_flag_name(other_name)} and {_get_flag_name(name)} must differ, got {topic!r}")
        return self
