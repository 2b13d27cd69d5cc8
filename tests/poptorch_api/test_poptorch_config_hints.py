"""What a file of options is told when it is nearly right."""

import pytest

import poptorch


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("deviceIterations = 4", "deviceIterations(4)"),
        ("deviceIteratons = 2 * 2", "deviceIterations(2 * 2)"),
        ("Training.gradientAccumulation = 8", "Training.gradientAccumulation(8)"),
        ("gradient_accumulation = 8", "Training.gradientAccumulation(8)"),
        ("replicationFactor: 2", "deviceIterations(4)"),
        ("replicationFactor 2", "deviceIterations(4)"),
    ],
)
def test_the_hint_is_a_line_that_works(tmp_path, line, hint):
    path = tmp_path / "a.conf"
    path.write_text(line)
    with pytest.raises(poptorch.ConfigFileError, match="line 1") as caught:
        poptorch.Options().loadFromFile(path)
    assert f" {hint}." in str(caught.value)
    path.write_text(hint)
    options = poptorch.Options().loadFromFile(path)
    assert (options.device_iterations, options.Training.gradient_accumulation) == (
        (4, 1) if "device" in hint else (1, 8)
    )


def test_a_setter_is_found_in_its_group(tmp_path):
    (tmp_path / "a.conf").write_text("gradientAccumulation(8)")
    with pytest.raises(poptorch.ConfigFileError, match="Did you mean 'Training.gradientAccumulation'"):
        poptorch.Options().loadFromFile(tmp_path / "a.conf")


def test_a_value_may_be_assigned_by_its_own_name(tmp_path):
    (tmp_path / "a.conf").write_text("device_iterations = 4\nTraining.gradient_accumulation = 8")
    options = poptorch.Options().loadFromFile(tmp_path / "a.conf")
    assert (options.device_iterations, options.Training.gradient_accumulation) == (4, 8)
