"""Fleet, the handle that a trainer holds."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, aclosing
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat, TypeVar

import ray
from ray import ObjectRef
from ray.actor import ActorProxy

from fleet.cluster import connection, placement
from fleet.cluster.actors import CoordinatorActor, stream_while_responsive, while_responsive
from fleet.cluster.launch import find, launch
from fleet.config.load import Source, load_config
from fleet.errors import FleetError, PublishRejected, describe
from fleet.models.prompts import Prompt, PromptEncoder
from fleet.plan import Plan, make_plan
from fleet.runs.records import TRAIN_TAG
from fleet.sync.staging import Staging
from fleet.sync.transports import BucketRef
from fleet.types import MAX_ROLLOUTS, Batch, PublishReport, Rollout, Sampling, Status

if TYPE_CHECKING:
    from fleet.sync.export import Weights
    from fleet.sync.ranks import Ranks
    from fleet.sync.reference import Reference, Scorer
    from fleet.sync.source import WeightSource

T = TypeVar("T")


class Fleet:
    """Get one from `start` or `connect`. Threads may share it, and Ray actors may be passed it."""

    def __init__(
        self, plan: Plan, coordinator: ActorProxy[CoordinatorActor], run_dir: Path
    ) -> None:
        self.run_dir, self.model = run_dir, plan.config.model
        self._plan = plan
        self._coordinator: ActorProxy[CoordinatorActor] | None = coordinator
        self._encoder = PromptEncoder(plan.model, trust_remote_code=plan.trusts_remote_code)
        self._sending = threading.Lock()
        self._resources = ExitStack()  # stays empty in a copy that was passed to an actor
        self._trainer: dict[str, Any] | None = None

    @classmethod
    def start(cls, config: Source, *, overrides: Sequence[str] = ()) -> Self:
        """Start the fleet of a YAML file, or of a mapping of the same shape, and wait for it."""
        plan = make_plan(load_config(config, overrides))
        with ExitStack() as resources:
            resources.enter_context(connection.connect(plan))
            plan = placement.fit(plan, outside_trainer=True)
            reservations = resources.enter_context(placement.reserve_replicas(plan))
            fleet = cls(*resources.enter_context(launch(plan, reservations)))
            if 0 < plan.trainer_gpus < 1:  # at once, or `scale` could give it to a replica
                fleet._trainer = resources.enter_context(placement.reserve_trainer(plan))
            fleet._resources = resources.pop_all()
        return fleet

    @classmethod
    def connect(cls, run_dir: str | os.PathLike[str] | None = None) -> Self:
        """Attach to a fleet that another job started on this Ray cluster. Closing only detaches.

        Where there are several, give one's run directory, or the last parts of its path.
        """
        with ExitStack() as resources:
            resources.enter_context(connection.connect(None))
            coordinator, folder = find(run_dir)
            plan = while_responsive(coordinator.attach.remote(), coordinator)
            fleet = cls(plan, coordinator, folder)
            fleet._resources = resources.pop_all()
        return fleet

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        pool: str | None = None,
        tag: str = TRAIN_TAG,
    ) -> Batch:
        """Sample each prompt: token ids, a string or chat messages. A failure is in its rollout."""
        return self.submit(prompts, sampling, pool=pool, tag=tag).result()

    def submit(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        pool: str | None = None,
        tag: str = TRAIN_TAG,
    ) -> "PendingBatch":
        """Like `generate`, but it returns at once, so that the caller can train meanwhile."""
        request = self._request(prompts, sampling, pool, tag)
        return PendingBatch(partial(self._wait, self._actor.generate.remote(*request)))

    async def stream(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        pool: str | None = None,
        tag: str = TRAIN_TAG,
    ) -> AsyncGenerator[tuple[int, Rollout]]:
        """Like `generate`, giving each rollout as it finishes, with its place in the batch.

        Closing the generator, or cancelling its task, frees the requests that are unfinished.
        """
        request = await asyncio.to_thread(self._request, prompts, sampling, pool, tag)
        stream = stream_while_responsive(self._actor.stream.remote(*request), self._actor)
        async with aclosing(stream):
            async for finished in stream:
                for pair in finished:
                    yield pair

    def score(
        self, sequences: Iterable[Sequence[int]], *, pool: str | None = None
    ) -> list[list[float]]:
        """For each list of token ids, the raw logprob of every token after the first."""
        checked = []
        for index, sequence in enumerate(_at_most(MAX_ROLLOUTS, sequences)):
            try:
                checked.append(self._encoder.token_ids(sequence))
            except (TypeError, ValueError) as error:
                raise ValueError(f"sequence {index}: {error}") from None
        return self._wait(self._actor.score.remote(checked, pool))

    def publish(
        self, weights: "Weights", *, reference: "Reference | Literal[False] | None" = None
    ) -> PublishReport:
        """Reload and verify every replica, and end the step.

        `weights` is a module, a mapping or iterable of (name, tensor), or a checkpoint directory.
        A PEFT model's LoRA adapter is served beside its base weights.
        If it is sharded into DTensors, every rank calls this.
        `reference` scores token-id lists on the trainer, for the canary. A module is its own,
        unless this is False. Raises PublishRejected if the fleet stays on the previous version.
        """
        from fleet.sync.modules import tensors_of
        from fleet.sync.ranks import Ranks
        from fleet.sync.reference import ask, of_weights
        from fleet.sync.sharded import is_sharded

        if not (reference is None or reference is False or callable(reference)):
            raise TypeError(f"reference must be a function or False, not {reference!r}")
        reference = of_weights(weights) if reference is None else reference
        score = partial(ask, reference) if reference else None
        weights = tensors_of(weights)
        return self._publish(weights, score, Ranks(sharded=is_sharded(weights)))

    def scale(self, replicas: int, *, pool: str | None = None) -> Status:
        """Resize a pool. Returns once new replicas serve, or surplus ones have drained."""
        return self._wait(self._actor.scale.remote(replicas, pool))

    def reserve_trainer(self) -> dict[str, Any]:
        """Ray options for a task or actor that trains: a GPU, or a share. Held until `close`."""
        return self._trainer or self._resources.enter_context(placement.reserve_trainer(self._plan))

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add the trainer's numbers to the record of the step in progress."""
        for name, value in metrics.items():
            if not (isinstance(name, str) and isinstance(value, SupportsFloat)):
                raise TypeError(f"metrics map names to numbers, not {name!r} to {value!r}")
        self._wait(self._actor.log.remote({name: float(value) for name, value in metrics.items()}))

    def status(self) -> Status:
        return self._wait(self._actor.status.remote())

    def close(self) -> None:
        """Record the step in progress, and stop all that `start` started."""
        self.__exit__(None, None, None)

    @property
    def tokenizer(self) -> Any:
        """The model's, from transformers."""
        return self._encoder.tokenizer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            if "_source" in vars(self):
                self._source.close()
            self._resources.__exit__(*exception)  # which records why the run ended
        finally:
            self._coordinator = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._plan, self._coordinator, self.run_dir)

    @cached_property
    def _source(self) -> "WeightSource":
        from fleet.sync.source import WeightSource

        node, lay_out = ray.get_runtime_context().get_node_id(), self._actor.lay_out.remote
        return WeightSource(self._plan, self.run_dir, node, lambda m: self._wait(lay_out(m)))

    def _request(
        self, prompts: Iterable[Prompt], sampling: Sampling | None, pool: str | None, tag: str
    ) -> tuple[list[list[int] | Rollout], Sampling, str | None, str]:
        sampling = Sampling() if sampling is None else sampling
        if isinstance(prompts, str | Mapping):
            raise TypeError("prompts must be a list of prompts; wrap a single one in a list")
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        if not (isinstance(tag, str) and tag.isprintable() and 0 < len(tag) <= 64):
            raise ValueError(f"tag must be 1 to 64 printable characters, not {tag!r}")
        encoded = [self._encoder.encode(p) for p in _at_most(MAX_ROLLOUTS // sampling.n, prompts)]
        return encoded, sampling, pool, tag

    def _publish(self, weights: "Weights", score: "Scorer | None", ranks: "Ranks") -> PublishReport:
        """Every rank sends its own shards. The first begins the publish, and commits it."""

        def begin(_: object) -> Staging:
            return self._wait(self._actor.begin_publish.remote(own.adapter, bool(score), origins))

        def deliver(refs: Mapping[str, BucketRef]) -> Callable[[], int]:
            return partial(self._wait, self._actor.write_bucket.remote(staging.publish_id, refs))

        def commit(score: "Scorer | None") -> PublishReport:
            committing = self._actor.commit.remote(staging.publish_id, own.tally.finish(), sent)
            if score:
                self._score_canary(staging.publish_id, score)
            return self._wait(committing)

        publish_id = None
        try:
            with self._sending:
                own = ranks.each(lambda: self._source.prepare(weights))
                origins = ranks.gather(own.origin)
                staging = ranks.first(begin)
                publish_id = staging.publish_id
                sent = ranks.gather(ranks.each(partial(self._source.send, own, staging, deliver)))
                ranks.add_up(own.tally.table)
            return ranks.first(commit, score)
        except PublishRejected as rejection:
            if not ranks.rank:
                self._wait(self._actor.reject.remote(publish_id, str(rejection)))
            raise

    def _score_canary(self, publish_id: int, score: "Scorer") -> None:
        """On the caller's thread, which is where its model expects to run."""
        while request := self._wait(self._actor.next_to_score.remote(publish_id)):
            try:
                scores = score(request.sequences, request.jittered)
            except BaseException as error:  # the fleet must not wait for an answer
                self._wait(self._actor.scored.remote(publish_id, describe(error)))
                raise
            self._wait(self._actor.scored.remote(publish_id, scores))

    @property
    def _actor(self) -> ActorProxy[CoordinatorActor]:
        if self._coordinator is None:
            raise FleetError("the fleet is closed")
        return self._coordinator

    def _wait(self, reference: "ObjectRef[T]") -> T:
        return while_responsive(reference, self._actor)


class PendingBatch:
    """What `Fleet.submit` returns."""

    def __init__(self, wait: Callable[[], Batch]) -> None:
        self._wait = wait

    def result(self) -> Batch:
        return self._wait()


def _at_most(limit: int, items: Iterable[Any]) -> list[Any]:
    taken = list(islice(items, limit + 1))
    if len(taken) > limit:
        raise ValueError(f"one call is limited to {MAX_ROLLOUTS:,} rollouts or sequences")
    return taken
