"""What --help shows first, and that it explains the rest."""

import re

import pytest

from convserve.cli import COMMANDS

FIRST = {
    "train": {"--name", "--test", "--arch", "--window"},
    "import": {"--name", "--labels", "--check"},
    "score": {"--output", "--segments"},
    "serve": {"--host", "--port"},
}


@pytest.fixture
def sections(cli, monkeypatch):
    """Each title in a command's help, with the flags under it and what is said of them."""
    monkeypatch.setenv("COLUMNS", "400")

    def read(command):
        panels = re.findall(r"(?ms)^╭─ (.*?) ─+╮\n(.*?)^╰", cli(command, "--help")[1])
        flags = r"(?m)^│[ *]{1,4}(--[\w-]+)(?: -[\w-]+| [A-Z_]+\b)* +(.*?) *│$"
        return {title: dict(re.findall(flags, body)) for title, body in panels if title != "Arguments"}

    return read


@pytest.mark.parametrize("command", [command for section in COMMANDS.values() for command in section])
def test_flags_come_in_short_sections_and_each_is_explained(sections, command):
    found = sections(command)
    assert "--store" in found["Where models are kept and run"]
    if "Main options" in found:
        assert next(iter(found)) == "Main options"
    assert FIRST.get(command, set()) <= set(found.get("Main options", ()))
    for title, flags in found.items():
        assert 1 <= len(flags) <= 8, f"Give some flags of {title!r} another section."
        assert [flag for flag, text in flags.items() if text.startswith("[") or not text] == []
