import threading
from itertools import count, islice

import pytest

from fleet.sync.threads import AHEAD, RUN_BYTES, map_ahead, map_in_runs


def test_results_come_in_order_and_few_items_are_taken_ahead():
    items = count()
    assert [*islice(map_ahead(str, islice(items, 1000)), 50)] == [*map(str, range(50))]
    assert next(items) == 50 + AHEAD


@pytest.mark.parametrize("sizes", [[], [0], [1, RUN_BYTES, 0, 2], [RUN_BYTES // 3] * 50])
def test_runs_lose_no_item(sizes):
    assert [*map_in_runs(str, sizes, nbytes=int)] == [*map(str, sizes)]


@pytest.mark.parametrize(("nbytes", "together"), [(RUN_BYTES // 4, 4), (RUN_BYTES * 4, 1)])
def test_runs_take_ahead_by_bytes(nbytes, together):
    items = count()
    next(map_in_runs(str, islice(items, 1000), lambda _: nbytes))
    assert next(items) == (1 + AHEAD) * together


def test_an_abandoned_map_joins_no_thread(monkeypatch):
    results = map_ahead(abs, range(1000))
    next(results)
    monkeypatch.setattr(threading.Thread, "join", lambda *_: pytest.fail("it could deadlock"))
    results.close()
