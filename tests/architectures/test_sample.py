"""A seeded sample of the sweep, in native code: one architecture for each of several tasks."""

import random

import pytest
from architectures import sweep, zoo

TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "CTC", "IMAGE_CLASSIFICATION")


@pytest.mark.parametrize("name", [random.Random(0).choice(zoo.names_for(task)) for task in TASKS])
def test_it_trains_compiled_and_gives_eager_numbers(name, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    assert sweep.outcome_of(name) == ("compiled", "")
