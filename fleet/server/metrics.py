"""The engines' load under vLLM's own names, by which prime-rl sets its concurrency."""

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    generate_latest,
)

from fleet import ReplicaState, Status

IN_SERVICE = ReplicaState.SERVING, ReplicaState.RELOADING


def of(status: Status, pool: str | None) -> Response:
    """Each replica is an `engine`, and has an even share of the coordinator's queue."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"vllm:{name}", meaning, ["engine", *labels], registry=registry)

    running = gauge("num_requests_running", "Requests in the engine's batch.")
    waiting = gauge("num_requests_waiting", "Requests that wait for room in a batch.")
    usage = gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
    cache = gauge("cache_config_info", "The size of the KV cache.", "kv_cache_size_tokens")
    preempted = Counter("vllm:num_preemptions", "Preemptions.", ["engine"], registry=registry)
    ours = (r for r in status.replicas if not r.frozen and pool in (None, r.pool))
    loads = {r.name: r.load for r in ours if r.load and r.state in IN_SERVICE}
    for place, (name, load) in enumerate(loads.items()):
        running.labels(name).set(load.running)
        waiting.labels(name).set(load.waiting + (status.queued + place) // len(loads))
        usage.labels(name).set(load.kv_usage)
        cache.labels(name, load.kv_tokens).set(1)
        preempted.labels(name).inc(load.preemptions)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
