"""What libraries such as optimum-graphcore rely on beyond the public names."""

import importlib.metadata

import pytest
import torch
from poptorch_models import Regressor, batch
from torch.testing import assert_close

import poptorch


def test_the_distribution_and_the_hardware_answer():
    assert importlib.metadata.version("poptorch") == poptorch.__version__ == "3.4.0"
    assert poptorch.ipuHardwareIsAvailable(16) and poptorch.ipuHardwareVersion() == 2


def test_private_members_of_the_executor():
    class Counting(poptorch._poplar_executor.PoplarExecutor):
        calls = 0

        def __call__(self, *args):
            self.calls += 1
            return super().__call__(*args)

    model, x = Regressor(), batch()[0]
    run = Counting(model, None, False, poptorch.__version__)
    assert run._user_model is model and not run._executable and not run._executable_inputs
    assert_close(run(x), model(x))
    assert run.calls == 1 and run._executable and run._executable_inputs.args[0].shape == x.shape
    assert run.options._values["device_iterations"] == 1
    with pytest.raises(poptorch.poptorch_core.Error):
        run(x[:1])


def test_unwrapping_to_save_does_not_interrupt_training():
    model, data = Regressor(), batch()
    trainer = poptorch.trainingModel(model)
    first = trainer(*data)[1]
    assert poptorch._impl.isWrapped(model)
    poptorch._impl.unwrapModelIfNecessary(model)
    expected = model(*data)[1]
    poptorch._impl.rewrapModelIfNecessary(model)
    assert expected < first and torch.allclose(trainer(*data)[1], expected)
