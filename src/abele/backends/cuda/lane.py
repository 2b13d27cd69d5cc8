"""All that the backend asks of `torch.cuda`: the streams that a program's calls run on, and its CUDA graphs."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from abele.collector import collector_paused
from abele.torch_compat.cuda_libraries import exact_convolutions, own_workspace

#: A smaller copy takes longer to start than to run.
CHUNK_BYTES = 1 << 20
#: Torch allows one capture at a time in a process.
_CAPTURING = threading.Lock()


class Lane:
    """A stream for the steps, which is also where they are captured, and one for the inputs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps, self.copies = torch.cuda.Stream(device), torch.cuda.Stream(device)
        #: No graph leaves a result in memory of its own, so all share it, in whatever order they run.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def call(self) -> Iterator[None]:
        """Inside, work goes to this lane, after all that the caller has launched. It is complete at the end."""
        with torch.cuda.device(self.device), exact_convolutions():
            for stream in (self.steps, self.copies):
                stream.wait_stream(torch.cuda.current_stream(self.device))
            try:
                with torch.cuda.stream(self.steps):
                    yield
            finally:
                self.copies.synchronize()
                self.steps.synchronize()

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    @staticmethod
    def pinned(size: int) -> Tensor:
        """Bytes of the host's that the GPU can copy to and from by itself. Torch keeps freed ones for the next use."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    @contextmanager
    def mirrored(self, tensors: Mapping[str, Tensor], are_new: bool) -> Iterator[dict[str, Tensor]]:
        """Within a call, tensors on the GPU for some of the host's, which take their values at any end."""
        there = {
            name: torch.zeros_like(x, device=self.device) if are_new else x.to(self.device)
            for name, x in tensors.items()
        }
        try:
            yield there
        finally:
            for name, x in tensors.items():
                if x.numel():
                    x.copy_(self.pinned(x.nbytes).view(x.dtype).view(x.shape).copy_(there[name]))

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Within a call, record what `launch` would do, without doing it. The result does it."""
        graph = torch.cuda.CUDAGraph()
        # Collecting another graph would end the capture, and so would a loader's thread in the global mode.
        with _CAPTURING, collector_paused(), own_workspace():
            self.steps.synchronize()
            torch.cuda.empty_cache()  # A graph cannot use cached memory, nor free it during a capture.
            graph.capture_begin(self._graphs[0].pool() if self._graphs else None, capture_error_mode="thread_local")
            try:
                launch()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graphs.append(graph)
        return graph.replay


class Upload:
    """One input of a call on its way to the GPU, a chunk ahead of the micro-batch that is being launched."""

    def __init__(self, lane: Lane, source: Tensor) -> None:
        self._lane, self._source = lane, source
        self._rows = max(1, CHUNK_BYTES * len(source) // max(source.nbytes, 1))
        # The memory belongs to the stream that first writes it, and lasts until the lane's call is complete.
        with torch.cuda.stream(lane.copies):
            self.tensor = torch.empty(source.shape, dtype=source.dtype, device=lane.device)
        self._arrivals: deque[torch.cuda.Event] = deque()
        #: The chunks before this one are there, or will never be needed.
        self._next: int | None = None

    def _send(self, chunk: int) -> None:
        if chunk * self._rows < len(self._source):
            rows = slice(chunk * self._rows, (chunk + 1) * self._rows)
            with torch.cuda.stream(self._lane.copies):
                self.tensor[rows].copy_(self._source[rows].pin_memory(), non_blocking=True)
            self._arrivals.append(self._lane.copies.record_event())

    def need(self, row: int) -> None:
        """Steps that are launched from now on may read this row. Rows are asked for in order, from any first one."""
        chunk = row // self._rows
        if self._next is None:
            self._send(chunk)
        if self._next in (None, chunk):
            self._lane.steps.wait_event(self._arrivals.popleft())
            self._next = chunk + 1
            self._send(self._next)
