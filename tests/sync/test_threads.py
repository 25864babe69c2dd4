import threading
from itertools import count, islice

import pytest

from fleet.sync.threads import map_ahead


def test_results_come_in_order_and_few_items_are_taken_ahead():
    items = count()
    assert [*islice(map_ahead(str, islice(items, 1000), 4), 50)] == [*map(str, range(50))]
    assert next(items) == 50 + 4


def test_an_abandoned_map_joins_no_thread(monkeypatch):
    results = map_ahead(abs, range(1000), 4)
    next(results)
    monkeypatch.setattr(threading.Thread, "join", lambda *_: pytest.fail("it could deadlock"))
    results.close()
