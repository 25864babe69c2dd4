from itertools import count, islice

from fleet.weights.threads import AHEAD, map_ahead


def test_results_come_in_order_and_few_items_are_taken_ahead():
    items = count()
    assert [*islice(map_ahead(str, islice(items, 1000)), 50)] == [*map(str, range(50))]
    assert next(items) == 50 + AHEAD
