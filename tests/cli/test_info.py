import json

import pytest
import torch

from abele.cli import main


def test_info_shows_what_a_program_would_get(monkeypatch, capsys):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    monkeypatch.setenv("ABELE_DEVICE", "cpu")
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert list(facts)[-4:] == ["device", "backend", "compiler", "cache"]
    assert facts["backend"].startswith("replay") and facts["device"].startswith("cpu")
    assert torch.__version__.startswith(facts["torch"])


@pytest.mark.parametrize("name", ["backend", "device"])
def test_a_bad_setting_is_shown_in_its_place(name, monkeypatch, capsys):
    monkeypatch.setenv(f"ABELE_{name.upper()}", "ipu")
    assert main(["info"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "error: " in line and "'ipu'" in line] == [name]
    assert lines[-1].startswith("cache")
