"""A client's side of a publish: every rank sends its shards, and the first begins and commits."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import ObjectRef

from fleet.cluster.rollouts import Coordinator
from fleet.cluster.waiting import repeating, while_responsive
from fleet.engine import canary
from fleet.errors import PublishRejected, describe
from fleet.plan import Plan
from fleet.sync.layout import Layout
from fleet.sync.manifest import Manifest
from fleet.sync.ranks import Ranks
from fleet.sync.reference import Scorer
from fleet.sync.source import WeightSource
from fleet.sync.staging import Staging
from fleet.sync.transports import BucketRef
from fleet.types import PublishReport

T = TypeVar("T")


class Publishing:
    """One for each process of a trainer. It makes one publish at a time."""

    def __init__(self, plan: Plan, run_dir: Path, coordinator: Coordinator) -> None:
        self._plan, self._run_dir, self._coordinator = plan, run_dir, coordinator

    def publish(
        self, weights: Any, score: Scorer | None, ranks: Ranks, *, adapter_only: bool
    ) -> PublishReport:
        actor = self._coordinator

        def begin(_: object) -> Staging:
            return self._wait(actor.begin_publish.remote(own.adapter, bool(score), origins))

        def deliver(refs: Mapping[str, BucketRef]) -> Callable[[], int]:
            return partial(self._wait, actor.write_bucket.remote(staging.publish_id, refs))

        def commit(score: Scorer | None) -> PublishReport:
            committing = actor.commit.remote(staging.publish_id, own.tally.finish(), sent)
            try:
                if score:
                    self._score_canary(staging.publish_id, score)
            except Exception:
                with suppress(PublishRejected):  # for the same reason. Unread, Ray would print it
                    self._wait(committing)
                raise
            return self._wait(committing)

        publish_id = None
        try:
            own = ranks.each(lambda: self._source.prepare(weights, adapter_only=adapter_only))
            origins = ranks.gather(own.origin)
            staging = ranks.first(begin)
            publish_id = staging.publish_id
            sent = ranks.gather(ranks.each(partial(self._source.send, own, staging, deliver)))
            ranks.add_up(own.tally.table)
            return ranks.first(commit, score)
        except PublishRejected as rejection:
            if not ranks.rank:
                self._wait(actor.reject.remote(publish_id, str(rejection)))
            raise

    def close(self) -> None:
        if "_source" in vars(self):
            self._source.close()

    @cached_property
    def _source(self) -> WeightSource:
        """Made within `Ranks.each`, so that every rank learns of a failure."""

        def lay_out(manifest: Manifest) -> Layout:
            return self._wait(*self._wait(self._coordinator.lay_out.remote([ray.put(manifest)])))

        node = ray.get_runtime_context().get_node_id()
        return WeightSource(self._plan, self._run_dir, node, lay_out)

    def _score_canary(self, publish_id: int, score: Scorer) -> None:
        """On the caller's thread, which is where its model expects to run."""
        answer = partial(self._coordinator.scored.remote, publish_id)
        while request := self._wait(self._coordinator.next_to_score.remote(publish_id)):
            try:
                with repeating(lambda: answer(None), self._plan.config.timeouts.stall / 5):
                    images = {index: canary.image() for index in request.with_image}
                    scores = score(request.sequences, request.jittered, images)
            except BaseException as error:  # the fleet must not wait for an answer
                self._wait(answer(describe(error)))
                raise
            self._wait(answer(scores))

    def _wait(self, reference: "ObjectRef[T]") -> T:
        return while_responsive(reference, self._coordinator)
