"""The command table, and errors that need no server."""

import sys

import pytest

from mentionflow.cli import COMMANDS, main


@pytest.fixture
def run_main(monkeypatch):
    """Return a function that runs a command in process, and returns its exit status or error message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mentionflow", *arguments])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code

    return run


def test_help_lists_commands_without_importing_them(cli):
    result = cli("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert all(command.summary in result.stdout for command in COMMANDS.values())
    assert "typer" in imported
    assert not imported & {"faust", "numpy", "pydantic", "rich", "torch"}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_help(run_main, capsys, command):
    assert run_main(command, "--help") == 0
    assert f"mentionflow {command}" in capsys.readouterr().out


def test_invalid_setting_error_names_flag_and_variable(cli):
    result = cli("enrich", MENTIONFLOW_LANGUAGES="dutch")
    assert result.returncode == 1
    assert result.stderr.startswith("mentionflow: --languages (MENTIONFLOW_LANGUAGES): ")
    assert "'dutch'" in result.stderr
    assert result.stderr.count("\n") == 1


def test_flag_overrides_variable(cli):
    assert cli("enrich", "--languages", "en", MENTIONFLOW_LANGUAGES="dutch").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_flag"),
    [
        (["delete"], "--id or --author"),
        (["delete", "--id", "1", "--id", ""], "--id"),
        (["delete", "--author", ""], "--author"),
        (["search", "--annotation", "profanity"], "--annotation"),
        (["search", "--since", "1d", "--until", "2d"], "--since"),
    ],
)
def test_invalid_arguments_error_names_flag(run_main, arguments, expected_flag):
    assert expected_flag in run_main(*arguments)
