"""Trains a model compiled and eagerly side by side, to check that the two agree."""

import copy
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch

from abele.frontends.poptorch import optim
from abele.frontends.poptorch.executor import PoplarExecutor, inferenceModel, trainingModel
from abele.frontends.poptorch.options import Options

MakeOptimizer = Callable[..., torch.optim.Optimizer]


class TrainingStepper:
    """Holds two copies of a model that returns `(output, loss)`: `cpu_model` runs eagerly, `ipu_model` compiled."""

    def __init__(
        self,
        model: torch.nn.Module,
        lr: float = 0.001,
        optimizer: MakeOptimizer = optim.Adam,
        options: Options | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        enable_fp_exception: bool = True,
        equal_nan: bool = False,
    ) -> None:
        self.lr, self.rtol, self.atol, self.equal_nan = lr, rtol, atol, equal_nan
        self.options, self.enable_fp_exception = Options() if options is None else options, enable_fp_exception
        self.training_model: PoplarExecutor | None = None
        self.setup_cpu(model.train(), optimizer)
        self.setup_ipu(model, optimizer)
        self.check_parameters()

    def setup_cpu(self, model: torch.nn.Module, optimizer: MakeOptimizer) -> None:
        self.cpu_model = copy.deepcopy(model)
        if weights := list(self.cpu_model.parameters()):
            self.optimizer = optimizer(weights, lr=self.lr)

    def setup_ipu(self, model: torch.nn.Module, optimizer: MakeOptimizer) -> None:
        self.ipu_model = copy.deepcopy(model)
        if self.enable_fp_exception:
            self.options.Precision.enableFloatingPointExceptions(True)
        if weights := list(self.ipu_model.parameters()):
            self.training_model = trainingModel(self.ipu_model, self.options, optimizer(weights, lr=self.lr))
        self.inference_model = inferenceModel(self.ipu_model, self.options)

    def assert_close(self, actual: object, expected: object, id: str) -> None:
        close = partial(torch.testing.assert_close, rtol=self.rtol, atol=self.atol, equal_nan=self.equal_nan)
        close(actual, expected, msg=lambda details: f"{id} was not equal: {details}")

    def check_parameters(self) -> None:
        for (name, eager), compiled in zip(self.cpu_model.named_parameters(), self.ipu_model.parameters(), strict=True):
            self.assert_close(compiled, eager, name)

    def cpu_step(self, batch: Sequence[object]) -> tuple[torch.Tensor, torch.Tensor]:
        self.optimizer.zero_grad()
        output, loss = self.cpu_model(*batch)
        loss.backward()
        self.optimizer.step()
        return output, loss

    def ipu_step(self, batch: Sequence[object], copy_weights: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.training_model, "The model has no parameters to train."
        output, loss = self.training_model(*batch)
        if copy_weights:
            self.training_model.copyWeightsToHost()
        return output, loss

    def run(self, num_steps: int, batch: Sequence[object], ipu_batch: Sequence[object] | None = None) -> None:
        """Compare outputs, losses and weights after each step. `ipu_batch` is `batch` with padding at its end."""
        assert self.training_model, "The model has no parameters to train."
        self.cpu_model.train()
        for _ in range(num_steps):
            expected, expected_loss = self.cpu_step(batch)
            output, loss = self.ipu_step(batch if ipu_batch is None else ipu_batch)
            if ipu_batch is not None:
                output, expected = output[: len(expected)], expected[: len(output)]
            self.assert_close(output, expected, "Output")
            self.assert_close(loss.float().reshape(()), expected_loss.float().reshape(()), "loss")
            self.check_parameters()

    def run_inference(self, batch: Sequence[object]) -> None:
        """The eager model is in evaluation mode and returns its output alone. The compiled one also returns a loss."""
        with torch.no_grad():
            expected = self.cpu_model.eval()(*batch)
        self.assert_close(self.inference_model(*batch)[0], expected, "inference")

    def benchmark(self, num_steps: int, batch: Sequence[object], devices: Collection[str] = "ipu") -> dict[str, float]:
        """The seconds that `num_steps` take after one to warm up, as `ipu_time` (compiled) and `cpu_time` (eager)."""
        if "gpu" in devices:
            raise NotImplementedError('`devices` may name "ipu" and "cpu". To compile for a GPU, set ABELE_DEVICE.')
        steps = {"ipu": lambda: self.ipu_step(batch, copy_weights=False), "cpu": lambda: self.cpu_step(batch)}
        seconds = {}
        for device in filter(devices.__contains__, steps):
            steps[device]()
            start = time.perf_counter()
            for _ in range(num_steps):
                steps[device]()
            seconds[f"{device}_time"] = time.perf_counter() - start
        return seconds
