"""Precedence, validation and secrecy of the settings, and the flags generated from them."""

import pickle
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.cli import options
from mentionflow.errors import KafkaClientError, MentionflowError, SettingsError
from mentionflow.settings import EnrichmentSettings, Settings

SECRET = "open-sesame-open-sesame"
SASL = {"sasl_username": "ada", "sasl_password": SECRET}


def test_settings_defaults_are_lossless_and_local():
    settings = Settings()
    assert (settings.auto_offset_reset, settings.http_host, settings.languages) == ("earliest", "127.0.0.1", ("en",))
    assert (settings.live_page, settings.stages) == (False, ())


def test_namespace_prefixes_unset_names():
    settings = Settings(namespace="acme", input_topic="shared.raw")
    assert settings.input_topic == "shared.raw"
    assert settings.output_topic == "acme.enriched"
    assert settings.filtered_topic == "acme.filtered"
    assert settings.dead_letter_topic == "acme.dead-letter"
    assert settings.consumer_group == "acme.workers"


def test_arguments_override_variables_and_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("MENTIONFLOW_LANGUAGES", "EN, nl,en")
    monkeypatch.setenv("MENTIONFLOW_STAGES", "a.b:First, c:Second")
    monkeypatch.setenv("MENTIONFLOW_HTTP_PORT", "1000")
    monkeypatch.setenv("MENTIONFLOW_MODEL", "")
    settings = Settings(http_port=2000)
    assert (settings.languages, settings.http_port, settings.model) == (("en", "nl"), 2000, None)
    assert settings.stages == ("a.b:First", "c:Second")


def test_enrichment_settings_ignore_invalid_service_variables(monkeypatch):
    for name in ("SASL_USERNAME", "SSL_CA_LOCATION", "SSL_UNKNOWN", "HTTP_PORT", "PARTITIONS"):
        monkeypatch.setenv(f"MENTIONFLOW_{name}", "invalid")
    monkeypatch.setenv("MENTIONFLOW_LANGUAGES", "nl")
    received = []
    names = (*options.INPUT, *options.ENRICHMENT, "processes")
    options.with_settings(*names)(lambda settings: received.append(settings))(**dict.fromkeys(names))
    assert received == [EnrichmentSettings(languages=("nl",))]
    with pytest.raises(SettingsError):
        Settings()


def test_from_settings_keeps_explicit_values_and_applies_overrides():
    settings = EnrichmentSettings.from_settings(Settings(namespace="acme", languages="nl", model="a"), model="b")
    assert (type(settings), settings.languages, settings.model) == (EnrichmentSettings, ("nl",), Path("b"))
    assert settings.model_fields_set == {"languages", "model"}
    assert EnrichmentSettings.from_settings(None) == EnrichmentSettings()


def render(settings):
    return f"{settings!r} {settings} {vars(settings)} {settings.model_dump()} {settings.model_dump_json()}"


def test_settings_representations_omit_secrets():
    url = f"https://ada:{SECRET}@one:9200,https://ada:{SECRET}@two:9200"
    secrets = dict.fromkeys(("ssl_key_password", "opensearch_password", "live_page_token"), SECRET)
    settings = Settings(
        security_protocol="sasl_ssl", ssl_certificate_location="a.pem", opensearch_url=url, **SASL, **secrets
    )
    for copy in (
        settings,
        settings.model_copy(),
        pickle.loads(pickle.dumps(settings)),
        Settings.from_settings(settings),
    ):
        assert SECRET not in render(copy)
        assert (copy.opensearch_url, copy.sasl_password.get_secret_value()) == (url, SECRET)
    assert "'http://localhost:9200'" in repr(Settings())


@given(st.sampled_from(["https://", "", "ftp://"]), st.text(",/@:#?%\n\\'a", max_size=5))
def test_settings_representations_omit_password_of_malformed_url(scheme, delimiters):
    assert "sesame" not in render(Settings(opensearch_url=f"{scheme}ada:sesame{delimiters}sesame@host:9200"))


def test_mask_secrets_replaces_encoded_and_escaped_forms():
    settings = Settings(opensearch_url="https://ada:p%40ss@one,http://two:9200", opensearch_password="back\\slash")
    text = "p%40ss p@ss back\\slash 'back\\\\slash' http://two:9200"
    assert settings.mask_secrets(text) == "*** *** *** '***' http://two:9200"


def test_command_error_omits_secrets():
    @options.with_settings("opensearch_password")
    def run_command(settings):
        raise KafkaClientError(f"rejected {SECRET}")

    with pytest.raises(MentionflowError, match=r"^rejected \*\*\*$"):
        run_command(opensearch_password=SECRET)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"languages": "english"}, "--languages (MENTIONFLOW_LANGUAGES): 'english'"),
        ({"languages": ","}, "--languages"),
        ({"namespace": "my client"}, "--namespace"),
        ({"output_topic": "mentions.raw"}, "--input-topic and --output-topic"),
        ({"langauges": "en"}, "'langauges'"),
        ({"sasl_pasword": SECRET}, "'sasl_pasword'"),
        ({"security_protocol": "SASL_SSL"}, "--sasl-username"),
        ({"sasl_password": SECRET}, "--sasl-password needs --security-protocol"),
        ({"security_protocol": "SSL", **SASL}, "--sasl-username needs --security-protocol"),
        ({"sasl_mechanism": "SCRAM-SHA-512"}, "--sasl-mechanism needs --security-protocol"),
        ({"ssl_ca_location": "ca.pem"}, "--ssl-ca-location needs --security-protocol"),
        ({"security_protocol": "SASL_PLAINTEXT", "ssl_ca_location": "ca.pem", **SASL}, "--ssl-ca-location needs"),
        ({"ssl_certificate_location": "a.pem"}, "--ssl-certificate-location needs --security-protocol"),
        ({"ssl_key_location": "a.key"}, "--ssl-key-location needs --security-protocol"),
        ({"ssl_key_password": SECRET}, "--ssl-key-password needs --security-protocol"),
        ({"security_protocol": "SSL", "ssl_key_location": "a.key"}, "needs --ssl-certificate-location"),
        ({"security_protocol": "SSL", "ssl_key_password": SECRET}, "needs --ssl-certificate-location"),
        ({"bootstrap_servers": "SSL://broker:9093"}, "--bootstrap-servers"),
        ({"bootstrap_servers": f"ada:{SECRET}@broker:9093"}, "--bootstrap-servers"),
        ({"live_page_token": "short"}, "--live-page-token"),
        ({"live_page_token": ""}, "--live-page-token"),
        ({"live_page_token": f"{SECRET}\n"}, "--live-page-token"),
    ],
)
def test_invalid_setting_error_names_setting_and_omits_secret(values, expected):
    with pytest.raises(SettingsError) as raised:
        Settings(**values)
    assert expected in str(raised.value)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("name", "closest"),
    [
        ("SECURITY_PROTOCL", "SECURITY_PROTOCOL"),
        ("SECURTY_PROTOCOL", "SECURITY_PROTOCOL"),
        ("SASL_MECHANISMS", "SASL_MECHANISM"),
        ("SSL_KEYSTORE_LOCATION", "SSL_KEY_LOCATION"),
        ("OPENSEARCH_USER", "OPENSEARCH_USERNAME"),
        ("LIVEPAGE_TOKEN", "LIVE_PAGE_TOKEN"),
    ],
)
def test_unknown_security_variable_is_rejected(monkeypatch, name, closest):
    monkeypatch.setenv(f"MENTIONFLOW_{name}", SECRET)
    with pytest.raises(SettingsError, match=f"^MENTIONFLOW_{name} .* MENTIONFLOW_{closest}$"):
        Settings()


def test_kubernetes_service_variables_are_ignored(monkeypatch):
    expected = Settings()
    for name in ("PORT", "SERVICE_HOST", "OPENSEARCH_PORT", "OPENSEARCH_SERVICE_HOST", "OPENSEARCH_PORT_9200_TCP"):
        monkeypatch.setenv(f"MENTIONFLOW_{name}", "tcp://10.0.0.1:9200")
    assert Settings() == expected


def test_every_setting_has_flag_and_documentation():
    assert sorted(name for members in options._PANELS.values() for name in members) == sorted(Settings.model_fields)
    manual = (Path(__file__).parents[2] / "docs" / "usage.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []
