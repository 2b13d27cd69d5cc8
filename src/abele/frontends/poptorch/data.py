"""PopTorch's DataLoader, whose batch is what one call of a model consumes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from abele.frontends.poptorch.data_async import AsynchronousDataAccessor, DropReport, sample_count
from abele.frontends.poptorch.data_batches import combined
from abele.frontends.poptorch.enums import DataLoaderMode
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.log import logger
from abele.frontends.poptorch.options import Options

__all__ = ["AsynchronousDataAccessor", "DataLoader"]


class DataLoader(torch.utils.data.DataLoader):
    """A torch DataLoader whose batches hold `batch_size` x iterations x replicas x accumulation samples.

    In a distributed run each instance gets its own share of the dataset, unless `auto_distributed_partitioning` is
    false. With `mode=Async`, workers read ahead even if `num_workers` is 0; `async_options` are the arguments of
    `AsynchronousDataAccessor`. `AsyncRebatched` also pools the workers' leftover samples, and lets each worker load
    `rebatched_worker_size` samples at a time. Other arguments are torch's.
    """

    _accessor: AsynchronousDataAccessor | None = None

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Sequence[object]] | None = None,
        **kwargs: Any,
    ) -> None:
        assert isinstance(options, Options), f"The first argument must be poptorch.Options, not {type(options)}."
        mode = DataLoaderMode(mode)
        options._freeze()
        self._options = options
        self._report_dropped = DropReport()
        self._is_user_batch_sampler_set = batch_sampler is not None
        self.rebatched_drop_last = self.batch_sampler_drop_last = drop_last
        sharded = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        if batch_sampler is not None:
            if batch_size != 1 or shuffle:
                raise Error("`batch_sampler` option is mutually exclusive with batch_size, shuffle.")
            if sharded:
                raise Error("`batch_sampler` option is mutually exclusive with auto_distributed_partitioning=True.")
            batch_size = getattr(batch_sampler, "batch_size", 1)

        groups = options.replication_factor // options.input_group_size
        self._micro_batches = options.device_iterations * groups * options.Training.gradient_accumulation
        self._combined_batch_size = size = None if batch_size is None else batch_size * self._micro_batches

        iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if sharded:
            assert not iterable, "auto_distributed_partitioning not supported for IterableDataset"
            assert size is not None, "batch_size=None not allowed when using auto_distributed_partitioning."
            assert not shuffle or options.exists("random_seed"), (
                "With auto_distributed_partitioning and shuffle, you must set poptorch.Options.randomSeed(), "
                "so that all instances shuffle alike."
            )
            seed = options.random_seed if shuffle else None
            dataset, shuffle = _Shard(dataset, options, size if drop_last else None, seed), False
        if iterable and num_workers > 1 and "worker_init_fn" not in kwargs:
            logger.warning(
                "IterableDataset used with num_workers=%d but no worker_init_fn: unless the dataset divides itself "
                "among the workers, every sample comes %d times.",
                num_workers,
                num_workers,
            )

        async_options = dict(async_options or {})
        pooled = mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and not drop_last)
        if batch_sampler is not None:
            kwargs |= {"batch_sampler": batch_sampler}
        elif pooled and size is not None:
            assert "rebatched_size" not in async_options, (
                "The mode sets it, so you cannot manually specify the rebatched_size in async_options."
            )
            assert (rebatched_worker_size or 0) <= size, (
                f"The rebatched_worker_size ({rebatched_worker_size}) must be <= to the combined batch size ({size})"
            )
            async_options["rebatched_size"] = size
            kwargs |= {"batch_size": rebatched_worker_size or size, "drop_last": False}
        else:
            kwargs |= {"batch_size": size, "drop_last": drop_last}
        persistent_workers = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(
            dataset, shuffle=shuffle, num_workers=num_workers, persistent_workers=persistent_workers, **kwargs
        )
        self._report_remainder(drop_last)
        if mode != DataLoaderMode.Sync:
            self._accessor = AsynchronousDataAccessor(self, **async_options)

    def _report_remainder(self, drop_last: bool) -> None:
        if self._is_user_batch_sampler_set or self._combined_batch_size is None:
            return
        try:
            count = sample_count(self)
        except (TypeError, NotImplementedError):
            return
        remainder = count % self._combined_batch_size
        if drop_last:
            self._report_dropped(self.dataset.dropped if isinstance(self.dataset, _Shard) else remainder)
        elif remainder:
            logger.warning(
                "With drop_last=False the last batch has %d samples instead of %d. A model takes only the shape "
                "that it was compiled for, so pad that batch.",
                remainder,
                self._combined_batch_size,
            )

    @property
    def combinedBatchSize(self) -> int | None:
        """The number of samples that one call of the model consumes."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stop the workers of an asynchronous loader."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __len__(self) -> int:
        if self._accessor is not None and self._accessor.rebatched_size:
            return len(self._accessor)
        count = super().__len__()
        if not self._is_user_batch_sampler_set:
            return count
        return count // self._micro_batches if self.batch_sampler_drop_last else math.ceil(count / self._micro_batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._accessor is not None:
            return iter(self._accessor)
        if isinstance(self.dataset, _Shard):
            self.dataset.next_epoch()
        if self._is_user_batch_sampler_set and self._micro_batches > 1:
            return combined(super().__iter__(), self._micro_batches, self.batch_sampler_drop_last, self._report_dropped)
        return super().__iter__()


class _Shard(torch.utils.data.Dataset):
    """One instance's consecutive share of a dataset, or of an order that all instances draw alike each epoch."""

    def __init__(self, dataset: Any, options: Options, step: int | None, seed: int | None) -> None:
        instance, instances = options.Distributed.processId, options.Distributed.numProcesses
        total = len(dataset)
        # Instances wait for each other in every step, so whole batches are dealt out equally.
        self.dropped = total % (step * instances) if step else 0
        share, extra = divmod(total - self.dropped, instances)
        self._start, self._length = instance * share + min(instance, extra), share + (instance < extra)
        self._dataset, self._epoch = dataset, 0
        # Shared, so that workers which outlive an epoch see the next one's order.
        self._order = torch.arange(self._start, self._start + self._length).share_memory_()
        self._random_state = None if seed is None else torch.Generator().manual_seed(seed).get_state()

    def next_epoch(self) -> None:
        if self._random_state is None:
            return
        generator = torch.Generator().set_state(self._random_state)
        self._epoch += 1
        # The SDK leaves out the front and the back by turns; doing so gives one seed the same batches here.
        start = self._start + self.dropped * (self._epoch % 2)
        self._order.copy_(torch.randperm(len(self._dataset), generator=generator)[start : start + self._length])
        self._random_state = generator.get_state()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> object:
        return self._dataset[int(self._order[index])]
