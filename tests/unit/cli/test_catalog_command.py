"""The parts of `mentionflow catalog` and `mentionflow feedback` that need no broker."""

import csv
import json

import pytest
import typer
from typer.testing import CliRunner

from mentionflow.cli.catalog import catalog, feedback
from mentionflow.errors import MentionflowError, SettingsError
from mentionflow.linking.loading import read_catalog


def invoke(app, *arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin)


def test_suggest_output_is_catalog_of_missing_names(tmp_path):
    posts = [f"=1+{index} my Samsung and my Toyota broke, help @SamsungUK @blorpbank @ToyotaUK" for index in range(3)]
    mentions = [{"id": 1, "content": text} for text in [*posts, *["hi @twice"] * 3]] + [{}]
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, mentions)))
    (tmp_path / "catalog.csv").write_text("id,name,type\ntoyota,Toyota,company\n")
    result = invoke(catalog, "suggest", tmp_path / "posts.jsonl", "--catalog", tmp_path / "catalog.csv")

    assert result.exit_code == 0
    assert "line 7" in result.stderr
    assert "1 of 7" in result.stderr
    assert not [cell for row in csv.reader(result.stdout.splitlines()) for cell in row if cell.startswith(("=", "@"))]
    (tmp_path / "suggested.csv").write_text(result.stdout)
    # A post's text must not become an attribute, which every linked entity would carry.
    entries = [(entry.name, entry.aliases, entry.attributes) for entry in read_catalog(tmp_path / "suggested.csv")]
    assert entries == [("@blorpbank", (), {}), ("Samsung", ("@SamsungUK",), {})]
    comments = [(row["_posts"], row["_example"]) for row in csv.DictReader(result.stdout.splitlines())]
    assert comments == [("3", f"'{posts[0]}")] * 2

    limited = invoke(catalog, "suggest", tmp_path / "posts.jsonl", "--at-least", 1, "--top", 1)
    assert [row["name"] for row in csv.DictReader(limited.stdout.splitlines())] == ["'@blorpbank"]


def test_suggest_without_valid_record_fails(tmp_path):
    (tmp_path / "posts.jsonl").write_text('{"key": 1, "body": "hi"}')
    result = invoke(catalog, "suggest", tmp_path / "posts.jsonl")
    assert isinstance(result.exception, MentionflowError)
    assert result.stdout == ""
    assert "--fields" in result.stderr + str(result.exception)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["push"], "FILE"),
        (["push", "catalog.csv", "--id", "a"], "FILE"),
        (["push", "--id", "a", "--name", "Acme"], '"type"'),
        (["remove", " "], "id"),
    ],
)
def test_catalog_invalid_arguments_fail_before_connecting(arguments, expected_text):
    error = invoke(catalog, *arguments).exception
    assert isinstance(error, SettingsError)
    assert expected_text in str(error)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "--export"),
        (["--list", "--export"], "--withdraw"),
        (["--list", "--entity", "a=b"], "--text"),
        (["--text", "hi"], "--wrong"),
        (["--text", "hi", "--entity", "hi"], "'hi'"),
        (["--text", "hi", "--entity", "Acme=company"], "'Acme'"),
    ],
)
def test_feedback_invalid_arguments_fail_before_connecting(arguments, expected_text):
    app = typer.Typer()
    app.command()(feedback)
    error = invoke(app, *arguments).exception
    assert isinstance(error, SettingsError)
    assert expected_text in str(error)
