"""The runs' figures, for Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.registry import Collector

from fleet.dashboard.index import RunIndex
from fleet.dashboard.records import INCIDENTS
from fleet.dashboard.run import Run
from fleet.runs.records import EVAL_TAG
from fleet.types import ErrorKind

IN_SERVICE = ("serving", "reloading", "asleep")
FAMILIES = {
    "rollouts": ("counter", "Training rollouts returned."),
    "tokens": ("counter", "Tokens in them."),
    "rollout_errors": ("counter", "Those that were returned with an error."),
    "tagged_errors": ("counter", "Rollouts with an error under other tags."),
    "non_finite_metrics": ("counter", "Steps in which the trainer logged NaN or infinity."),
    "retries": ("counter", "Attempts that failed and were tried again."),
    "events": ("counter", "Events of the run."),
    "replica_rollouts": ("counter", "Training rollouts, by replica."),
    "replica_errors": ("counter", "Those with an error, by replica."),
    "replica_serving": ("gauge", "1 if the replica is in service."),
    "step": ("gauge", "The latest step that has ended."),
    "weight_version": ("gauge", "The version in service."),
    "running": ("gauge", "1 until the run is closed."),
    "last_report_timestamp_seconds": ("gauge", "When the run last showed a sign of life."),
    "step_seconds": ("gauge", "Where the latest step's time went."),
    "trainer_metric": ("gauge", "What the trainer logged in that step, or since."),
}

Sample = tuple[str, dict[str, str], float]


class RunCollector(Collector):
    def __init__(self, index: RunIndex) -> None:
        self._index = index

    def collect(self) -> list[Metric]:
        metrics = {n: Metric(f"fleet_{n}", doc, kind) for n, (kind, doc) in FAMILIES.items()}
        for name, run in self._index.each():
            for family, labels, value in _samples(run):
                metric = metrics[family]
                suffix = "_total" * (metric.type == "counter")
                metric.add_sample(metric.name + suffix, {"run": name, **labels}, value)
        return list(metrics.values())


def _samples(run: Run) -> Iterator[Sample]:
    run.count_by_replica()
    totals = run.totals
    yield from ((name, {}, totals["all"][name]) for name in ("rollouts", "tokens"))
    # Each begins at 0, or `increase` would miss the first of a kind.
    for kind in sorted({*map(str, ErrorKind), *totals["errors"], *totals["retried"]}):
        yield "rollout_errors", {"kind": kind}, totals["errors"][kind]
        yield "retries", {"kind": kind}, totals["retried"][kind]
    for tag in sorted({EVAL_TAG, *run.tagged}):
        errors: Mapping[str, int] = run.tagged.get(tag, {})
        for kind in sorted({*map(str, ErrorKind), *errors}):
            yield "tagged_errors", {"tag": tag, "kind": kind}, errors.get(kind, 0)
    yield "non_finite_metrics", {}, len(run.non_finite)
    for event in sorted({*INCIDENTS, *totals["events"]}):
        yield "events", {"event": event}, totals["events"][event]
    for name, replica in run.replicas.items():
        yield "replica_rollouts", {"replica": name}, replica.rollouts or 0
        yield "replica_errors", {"replica": name}, replica.errors
        if replica.state != "removed" and run.state != "finished":
            yield "replica_serving", {"replica": name}, replica.state in IN_SERVICE
    yield "weight_version", {}, run.version
    yield "running", {}, run.state != "finished"
    yield "last_report_timestamp_seconds", {}, run.reported
    for row in run.rows[-1:]:
        yield "step", {}, row.step
        yield from (("step_seconds", {"stage": s}, seconds) for s, seconds in row.seconds.items())
    latest = (row.metrics for row in (*run.rows[-1:], run.open_step) if row)
    for name, value in {name: value for row in latest for name, value in row.items()}.items():
        yield "trainer_metric", {"name": name}, float("nan") if value is None else value
