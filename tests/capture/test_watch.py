"""The quick check of premises sees every change of what an object holds, with and without the versions of dicts."""

import random
from collections import Counter, OrderedDict, deque

import pytest

from abele.capture import watch
from abele.capture.places import Snapshot


class Slotted:
    __slots__ = ("a", "__dict__")


class World:
    rate = 1

    def __init__(self):
        self.number, self.items, self.more, self.empty, self.nothing = 1, [1, [2]], [3], {}, set()
        self.ordered, self.counts, self.queue, self.slotted = OrderedDict(a=1, b=2), Counter(a=1), deque([1]), Slotted()
        self.table, self.slotted.a = {"a": 1}, 1


CHANGES = [
    lambda w: setattr(w, "number", 1.0),
    lambda w: setattr(w, "number", True),
    lambda w: setattr(w, "new", None),
    lambda w: delattr(w, "number"),
    lambda w: setattr(w, "empty", {}),
    lambda w: w.empty.update(a=1),
    lambda w: w.nothing.add(1),
    lambda w: w.items[1].append(2),
    lambda w: w.more.insert(0, w.items.pop()),
    lambda w: w.ordered.move_to_end("a"),
    lambda w: w.counts.update(a=1),
    lambda w: w.queue.appendleft(0),
    lambda w: w.table.update(b=w.table.pop("a")),
    lambda w: setattr(w.slotted, "a", 2),
    lambda w: setattr(w.slotted, "b", 2),
    lambda w: setattr(type(w), "rate", 2),
]


@pytest.mark.parametrize("has_versions", [watch._has_versions(), False])
@pytest.mark.parametrize("index", range(len(CHANGES)))
def test_a_change_is_seen_after_any_number_of_writes_that_changed_nothing(index, has_versions, monkeypatch):
    monkeypatch.setattr(watch, "_has_versions", lambda: has_versions)
    monkeypatch.setattr(World, "rate", 1)
    world, rng = World(), random.Random(index)
    watcher = watch.Watch(Snapshot({"": world}).tables, ())
    for _ in range(rng.randrange(4)):
        table = rng.choice([vars(world), world.empty, world.table, world.counts])
        table["passing"] = 1
        del table["passing"]
        assert watcher.is_quiet()
    assert watcher.is_quiet()
    CHANGES[index](world)
    assert not watcher.is_quiet() and not watcher.is_quiet()
