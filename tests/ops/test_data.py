import gc
import multiprocessing
import os
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, Dataset, IterableDataset, default_collate, get_worker_info

import poptorch
from abele.frontends.poptorch.data_batches import rebatched
from poptorch import DataLoaderMode as Mode

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Counting(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, self.count, worker.num_workers))


class Failing(Dataset):
    def __init__(self, fail, at):
        self.fail, self.at = fail, at

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.fail() if index == self.at else index


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()
    assert set(multiprocessing.active_children()) <= before


def epoch(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("drop_last", [True, False])
def test_batches_cover_one_call_in_every_mode(mode, drop_last, caplog):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    options.Training.gradientAccumulation(3)
    loader = poptorch.DataLoader(options, range(53), 2, drop_last=drop_last, mode=mode, rebatched_worker_size=5)
    expected = [list(range(53)[start : start + 24]) for start in (0, 24, 48)][: 3 - drop_last]
    next(iter(loader))
    assert epoch(loader) == epoch(loader) == expected and len(loader) == len(expected)
    assert len(caplog.records) == 1 and "5 samples" in caplog.text


def test_asynchronous_loading_leaves_this_process_and_reshuffles():
    loader = poptorch.DataLoader(
        poptorch.Options(), range(50), 50, shuffle=True, mode=Mode.Async, collate_fn=lambda rows: (os.getpid(), rows)
    )
    [(worker, first)], [(same_worker, second)] = loader, loader
    assert worker == same_worker != os.getpid()
    assert first != second and sorted(first) == sorted(second) == list(range(50))


def test_rebatching_pools_what_the_workers_have_left(caplog):
    loader = poptorch.DataLoader(
        poptorch.Options(), Counting(23), 5, num_workers=3, mode=Mode.AsyncRebatched, worker_init_fn=None
    )
    for _ in range(2):
        assert len(set(sum(epoch(loader), []))) == 20
    assert caplog.text.count("3 samples") == 1


@given(st.lists(st.integers(1, 7), max_size=6), st.integers(1, 9))
def test_rebatching_keeps_rows_together_in_any_container(sizes, size):
    rows = [{"x": torch.full((2,), i), "pair": (float(i), f"name {i}")} for i in range(sum(sizes))]
    source = (default_collate(rows[sum(sizes[:k]) : sum(sizes[: k + 1])]) for k in range(len(sizes)))
    expected = [default_collate(rows[start : start + size]) for start in range(0, len(rows), size)]
    assert repr(list(rebatched(source, size, False, print))) == repr(expected)


def test_a_batch_samplers_batches_are_joined():
    sampler = BatchSampler(range(11), 2, drop_last=False)
    loader = poptorch.DataLoader(poptorch.Options().deviceIterations(4), range(11), batch_sampler=sampler)
    assert epoch(loader) == [list(range(8))] and len(loader) == 1


@pytest.mark.parametrize(("mode", "workers"), [(Mode.Sync, 0), (Mode.Sync, 1), (Mode.Async, 0)])
def test_instances_get_equal_disjoint_shares_that_change_each_epoch(mode, workers):
    def shares(instance):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(instance, 3)
        loader = poptorch.DataLoader(options, range(50), 4, shuffle=True, num_workers=workers, mode=mode)
        return [set(sum(epoch(loader), [])) for _ in range(2)]

    first, second = zip(*map(shares, range(3)), strict=True)
    assert len(set.union(*first)) == len(set.union(*second)) == 48
    assert all(len(a) == len(b) == 16 and a != b for a, b in zip(first, second, strict=True))


def test_the_accessor_takes_any_iterable():
    accessor = poptorch.AsynchronousDataAccessor([torch.ones(2), torch.ones(3)])
    assert epoch(accessor) == epoch(accessor) == [[1, 1], [1, 1, 1]] and len(accessor) == 2
    accessor.terminate()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize(
    ("fail", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: time.sleep(0.2) or os._exit(3), RuntimeError)]
)
def test_a_workers_exception_or_death_reaches_the_caller(fail, error, persistent):
    loader = poptorch.DataLoader(
        poptorch.Options(), Failing(fail, 20), num_workers=2, persistent_workers=persistent, mode=Mode.Async
    )
    with pytest.raises(error):
        epoch(loader)
    assert not multiprocessing.active_children()


def test_a_dataset_that_cannot_start_is_reported_at_once():
    with pytest.raises(poptorch.Error, match="failed to start: ZeroDivisionError"):
        poptorch.DataLoader(poptorch.Options(), Failing(lambda: 1 / 0, 0), mode=Mode.Async)
    with pytest.raises(poptorch.Error, match="empty"):
        poptorch.DataLoader(poptorch.Options(), range(3), 4, mode=Mode.Async)
