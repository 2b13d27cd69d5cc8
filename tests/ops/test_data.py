import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import numpy as np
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


class Rows(Dataset):
    """Notes in which process it was unpickled."""

    unpickled_in = 0

    def __init__(self, rows, extra=None):
        self.rows, self.extra = rows, extra

    def __setstate__(self, state):
        vars(self).update(state, unpickled_in=os.getpid())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], self.unpickled_in == os.getpid()

    def start(self, worker):
        self.rows = [row + 100 for row in self.rows]


class Addresses(Rows):
    def __getitem__(self, index):
        return np.asarray(self.rows[index]).ctypes.data


class NeverLoads:
    def __reduce__(self):
        return int, ("not a number",)


def read(dataset, **arguments):
    loader = poptorch.DataLoader(poptorch.Options(), dataset, len(dataset), mode=Mode.Async, **arguments)
    [(rows, copied)] = loader
    return rows.tolist(), bool(copied.all())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("change", [np.fliplr, np.rot90, lambda rows: rows.astype(">i4")])
def test_workers_read_a_pickled_copy(change, workers):
    rows = change(np.arange(6).reshape(3, 2))
    assert read(Rows(rows), num_workers=workers) == (rows.tolist(), True)


def test_a_method_given_as_worker_init_fn_belongs_to_the_copy():
    dataset = Rows([1, 2])
    assert read(dataset, num_workers=1, worker_init_fn=dataset.start) == ([101, 102], True)
    assert read(dataset, num_workers=1, worker_init_fn=lambda worker: dataset.start(worker))[0] == [101, 102]


@pytest.mark.parametrize("extra", [threading.Lock(), lambda: 0, NeverLoads()])
def test_what_cannot_be_pickled_is_read_as_it_is(extra):
    assert read(Rows([1, 2], extra)) == ([1, 2], False)


def test_the_fork_strategy_makes_no_copy():
    assert read(Rows([1, 2]), async_options={"sharing_strategy": poptorch.SharingStrategy.Fork}) == ([1, 2], False)


def test_bulk_data_is_not_copied(tmp_path):
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(9), 4)
    mapped = np.memmap(tmp_path / "rows", mode="w+", shape=(4, 4))[::2]
    dataset = Addresses([torch.ones(3), np.ones(3), windows, mapped, multiprocessing.RawArray("i", 3)])
    loader = poptorch.DataLoader(poptorch.Options(), dataset, 5, mode=Mode.Async)
    assert epoch(loader) == [[dataset[index] for index in range(5)]]


@pytest.mark.parametrize("persistent", [True, False])
def test_dropping_a_loader_stops_its_workers_without_the_cycle_collector(persistent):
    gc.disable()
    try:
        loader = poptorch.DataLoader(
            poptorch.Options(), range(99), num_workers=1, persistent_workers=persistent, mode=Mode.Async
        )
        assert multiprocessing.active_children()
        del loader
        assert not multiprocessing.active_children()
    finally:
        gc.enable()


def test_loaders_that_live_until_exit_end_in_silence():
    program = (
        "import poptorch, sys, torch\n"
        "class Data(torch.utils.data.Dataset):\n"
        "    __len__, __getitem__ = lambda self: 9, lambda self, index: index\n"
        "loaders = [poptorch.DataLoader(poptorch.Options(), Data(), mode=mode) for mode in poptorch.DataLoaderMode]\n"
        "accessor = poptorch.AsynchronousDataAccessor(Data())\n"
        "sys.kept = list(sys.modules.values())  # So Python empties Abele's modules before it drops the loaders.\n"
        "print([int(next(iter(loader))) for loader in (*loaders, accessor)])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0, 0, 0, 0]\n", "")
