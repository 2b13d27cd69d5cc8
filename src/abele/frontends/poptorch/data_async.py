"""Loading ahead of the model, in torch's worker processes."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from abele.frontends.poptorch.data_batches import rebatched
from abele.frontends.poptorch.data_copies import read_from_a_copy
from abele.frontends.poptorch.enums import SharingStrategy
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.log import logger
from abele.torch_compat.loaders import stop_workers, with_own_workers


class AsynchronousDataAccessor:
    """Iterates over a dataset, a data loader or any other iterable, which other processes read ahead.

    A data loader's own workers do the reading, and one worker is started for anything that has none. At least
    `buffer_size` batches are kept ready. `rebatched_size` regroups the rows into batches of that size.
    Workers read a pickled copy of the dataset, unless `sharing_strategy` is `Fork` or it cannot be pickled.
    `miss_sleep_time_in_ms`, `load_indefinitely` and `early_preload` tuned the SDK's ring buffer and have no effect:
    reading starts at once, and every epoch starts from the beginning.
    """

    def __init__(
        self,
        dataset: object,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if getattr(dataset, "_accessor", None) is not None:
            raise Error(
                "The DataLoader already uses an AsynchronousDataAccessor internally. "
                "Iterate over it directly, or make it with mode=poptorch.DataLoaderMode.Sync."
            )
        assert rebatched_size is None or rebatched_size >= 1, "rebatched_size must be None or greater than 0"
        self.rebatched_size = rebatched_size
        # Only a PopTorch loader can ask to keep a last, short batch.
        self._drop_last = getattr(dataset, "rebatched_drop_last", True)
        if not isinstance(dataset, torch.utils.data.DataLoader):
            dataset = torch.utils.data.DataLoader(_Items(dataset), batch_size=None, collate_fn=_unchanged)
        self._loader: Any = with_own_workers(dataset, math.ceil(buffer_size / max(1, dataset.num_workers)))
        if sharing_strategy != SharingStrategy.Fork:
            read_from_a_copy(self._loader)
        self._batches = self._start_early()
        self._fresh = True

    def _start_early(self) -> Iterator[object]:
        """Wait for the first batch, so that a dataset that cannot be read is reported where it was given."""
        try:
            batches = iter(self._loader)
            first = list(itertools.islice(batches, 1))
        except Exception as error:
            self.terminate()
            logger.error("%s", error)  # With the worker's traceback, which the message below leaves out.
            raise Error(f"AsynchronousDataAccessor worker thread failed to start: {_last_line(error)}") from error
        if not first:
            self.terminate()
            raise Error("The Dataset is empty, or holds less than one batch and drop_last is True.")
        return self._regrouped(itertools.chain(first, batches))

    def _regrouped(self, batches: Iterable[object]) -> Iterator[object]:
        if self.rebatched_size is None:
            return iter(batches)
        report = getattr(self._loader, "_report_dropped", None) or DropReport()
        return rebatched(batches, self.rebatched_size, self._drop_last, report)

    def terminate(self) -> None:
        """Stop the workers. Iterating again starts new ones."""
        stop_workers(self._loader)
        self._batches, self._fresh = iter(()), False

    def __len__(self) -> int:
        loader = self._loader
        if self.rebatched_size is None:
            return len(loader)
        if loader.batch_size is not None and not loader.drop_last:
            rows = sample_count(loader)
        else:
            rows = len(loader) * (getattr(loader, "combinedBatchSize", None) or loader.batch_size or 1)
        return rows // self.rebatched_size if self._drop_last else math.ceil(rows / self.rebatched_size)

    def __iter__(self) -> "AsynchronousDataAccessor":
        if not self._fresh:
            self._batches, self._fresh = self._regrouped(self._loader), True
        return self

    def __next__(self) -> Any:
        self._fresh = False
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException:
            self.terminate()
            raise


class DropReport:
    """Tells the user, once, how many samples an epoch leaves out."""

    said = False

    def __call__(self, count: int) -> None:
        if count and not self.said:
            self.said = True
            logger.warning("drop_last=True leaves out %d samples of each epoch, which do not fill a batch.", count)


class _Items(torch.utils.data.IterableDataset):
    def __init__(self, source: Any) -> None:
        self.source = source

    def __iter__(self) -> Iterator[object]:
        if hasattr(self.source, "__iter__") or not hasattr(self.source, "__len__"):
            return iter(self.source)
        return (self.source[index] for index in range(len(self.source)))

    def __len__(self) -> int:
        return len(self.source)


def _unchanged(item: object) -> object:
    return item


def sample_count(loader: Any) -> int:
    iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return len(loader.dataset if iterable else loader.sampler)


def _last_line(error: Exception) -> str:
    """Torch puts a worker's whole traceback into the message."""
    return (str(error).strip() or repr(error)).splitlines()[-1]
