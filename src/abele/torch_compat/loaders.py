"""The worker processes of torch's DataLoader."""

import copy
import weakref
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter


def with_own_workers(loader: DataLoader, prefetch: int) -> DataLoader:
    """A loader like this one, with at least one worker, each of which keeps at least `prefetch` batches ready."""
    twin = copy.copy(loader)
    vars(twin).update(_iterator=None, prefetch_factor=max(prefetch, loader.prefetch_factor or 1))
    if loader.num_workers == 0:
        vars(twin).update(num_workers=1, persistent_workers=True, worker_init_fn=None)
    # Without a cycle, the workers end as soon as the loader is dropped, by torch's own finalizer.
    start: Any = weakref.WeakMethod(twin._get_iterator)
    # Torch only keeps hold of persistent workers, and we must be able to stop the others too.
    started: list[_BaseDataLoaderIter] = []
    vars(twin)["_started"] = started

    def remember() -> _BaseDataLoaderIter:
        started[:] = [start()()]
        return started[0]

    vars(twin)["_get_iterator"] = remember
    return twin


def stop_workers(loader: DataLoader) -> None:
    """End the workers of a loader from `with_own_workers`. Its next epoch starts new ones."""
    started = vars(loader)["_started"]
    while started:
        started.pop()._shutdown_workers()
    loader._iterator = None
