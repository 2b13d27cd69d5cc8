import pytest
from gpu.fake_device import also_on_a_fake_gpu  # noqa: F401


@pytest.fixture(autouse=True)
def every_program_suits_a_gpu(also_on_a_fake_gpu):  # noqa: F811
    pass
