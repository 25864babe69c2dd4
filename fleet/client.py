"""Fleet, the handle that a trainer holds."""

import asyncio
import logging
import os
import secrets
import sys
import threading
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, aclosing, contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat, TypeVar

from ray import ObjectRef
from ray.actor import ActorProxy

from fleet.cluster import connection, placement, rollouts
from fleet.cluster.actors import CoordinatorActor
from fleet.cluster.launch import find, launch
from fleet.cluster.rollouts import PendingBatch as PendingBatch
from fleet.cluster.waiting import repeating, while_responsive
from fleet.config.load import Source, load_config
from fleet.control.calls import Call, known_pool
from fleet.errors import FleetError
from fleet.models.model import fetch
from fleet.models.prompts import Given, Prompt, PromptEncoder, Template
from fleet.packed import unpack
from fleet.plan import Plan, make_plan
from fleet.runs.records import TRAIN_TAG, reward_lines
from fleet.types import (
    MAX_LABEL_CHARS,
    MAX_ROLLOUTS,
    Batch,
    PublishReport,
    Reward,
    Rollout,
    Sampling,
    Scores,
    Status,
)

if TYPE_CHECKING:
    from fleet.cluster.publishing import Publishing
    from fleet.sync.export import Weights
    from fleet.sync.reference import Reference

NEARLY_FULL = "the disk of %s is nearly full: %d sound rollouts of step %d were not stored"

T = TypeVar("T")
Stream = AsyncGenerator[tuple[int, Rollout]]

logger = logging.getLogger(__name__)


class Fleet:
    """Get one from `start` or `connect`. Threads may share it, and Ray actors may be passed it."""

    def __init__(
        self, plan: Plan, coordinator: ActorProxy[CoordinatorActor], run_dir: Path
    ) -> None:
        self.run_dir, self.model = run_dir, plan.config.model
        self._plan = plan
        self._coordinator: ActorProxy[CoordinatorActor] | None = coordinator
        pools = None, *plan.config.frozen_pools
        self._encoders = {pool: plan.encoder(self._context, pool) for pool in pools}
        self._one_publish = threading.Lock()
        self._resources = ExitStack()  # stays empty in a copy that was passed to an actor
        self._trainer: dict[str, Any] | None = None
        self._borrowed: list[placement.GpuId] = []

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
        tag: str | None = None,
        labels: Sequence[str] | None = None,
        images: Sequence[Collection[Any]] | None = None,
    ) -> Batch:
        """Sample each prompt: token ids, a string or chat messages. A failure is in its rollout.

        `labels` has a text for each prompt, such as its row, to be stored with its rollouts.
        `images` has a list for each prompt, where prompts are token ids that have image tokens.
        """
        call, given = self._call(prompts, sampling, pool, tag, labels, images)
        return rollouts.generate(
            lambda: self._actor, call, self._encoder_of(pool).encode_all(given)
        )

    def submit(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        pool: str | None = None,
        tag: str | None = None,
        labels: Sequence[str] | None = None,
        images: Sequence[Collection[Any]] | None = None,
    ) -> PendingBatch:
        """Like `generate`, but it returns at once, so that the caller can train meanwhile."""
        call, given = self._call(prompts, sampling, pool, tag, labels, images)
        return PendingBatch(lambda: self._actor, call, self._encoder_of(pool).encode_all(given))

    async def stream(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        pool: str | None = None,
        tag: str | None = None,
        labels: Sequence[str] | None = None,
        images: Sequence[Collection[Any]] | None = None,
        in_pieces: bool = False,
    ) -> Stream:
        """Like `generate`, giving each rollout as it finishes, with its place in the batch.

        With `in_pieces`, its new tokens come before it, as rollouts whose finish_reason is "piece".
        Closing the generator, or cancelling its task, frees the requests that are unfinished.
        """
        encode = self._encoder_of(pool).encode_all
        arguments = prompts, sampling, pool, tag, labels, images
        call, given = await asyncio.to_thread(self._call, *arguments)
        stream = rollouts.stream(self._actor, call._replace(in_pieces=in_pieces), given, encode)
        async with aclosing(stream):
            async for pair in stream:
                yield pair

    def multiplexed(self, pool: str | None) -> Callable[[list[Prompt], Sampling, bool], Stream]:
        """`stream` for the loop of `fleet serve`, whose many small calls then share Ray calls."""
        channel, encode = rollouts.Channel(self._actor), self._encoder_of(pool).encode_all

        def stream(prompts: list[Prompt], sampling: Sampling, in_pieces: bool) -> Stream:
            call, given = self._call(prompts, sampling, pool, None, None, None)
            call = call._replace(in_pieces=in_pieces)
            return rollouts.stream(self._actor, call, given, encode, channel)

        return stream

    def score(
        self,
        sequences: Iterable[Sequence[int]],
        *,
        pool: str | None = None,
        images: Sequence[Collection[Any]] | None = None,
    ) -> Scores:
        """For each list of token ids, the raw logprob of every token after the first."""
        checked, encoder = [], self._encoder_of(pool)
        for index, pair in enumerate(_paired(_at_most(MAX_ROLLOUTS, sequences), images)):
            try:
                checked.append(rollouts.packed(encoder.token_ids(*pair)))
            except (TypeError, ValueError) as error:
                raise ValueError(f"sequence {index}: {error}") from None
        version, logprobs = self._wait(self._actor.score.remote(checked, pool))
        scores = Scores(unpack(row, "f") for row in logprobs)
        scores.weight_version = version
        return scores

    def publish(
        self,
        weights: "Weights",
        *,
        reference: "Reference | Literal[False] | None" = None,
        adapter_only: bool = False,
    ) -> PublishReport:
        """Reload and verify every replica, and end the step.

        `weights` is a module, a mapping or iterable of (name, tensor), or a checkpoint directory.
        A PEFT model's LoRA adapter is served beside its base weights or, with `adapter_only`,
        beside version 0's. The model's own are then neither read nor sent.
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
        if reference is None:
            reference = of_weights(weights, self._encoders[None].vision)
        score = partial(ask, reference) if reference else None
        weights = tensors_of(weights)
        ranks = Ranks(sharded=is_sharded(weights))
        with self._one_publish:
            report = self._publishing.publish(weights, score, ranks, adapter_only=adapter_only)
        if report.unstored and not ranks.rank:
            logger.warning(NEARLY_FULL, self.run_dir, report.unstored, report.step)
        for warning in () if ranks.rank else report.warnings:
            logger.warning("step %d: %s", report.step, warning)
        return report

    @contextmanager
    def trainer_turn(self) -> Iterator[None]:
        """Under `colocate`, the replicas sleep through this block. Otherwise it does nothing.

        They wake at the next publish, or at the first call after the block that needs them.
        """
        with ExitStack() as turn:
            if self._plan.config.colocate:
                name = secrets.token_hex(8)
                turn.callback(lambda: self._wait(self._actor.end_turn.remote(name)))
                renew = partial(self._actor.renew_turn.remote, name)
                turn.enter_context(repeating(renew, self._plan.config.timeouts.stall / 5))
                if not self._wait(self._actor.begin_turn.remote(name)):
                    raise FleetError("the trainer was silent for timeouts.stall, and lost its turn")
            yield

    def scale(self, replicas: int, *, pool: str | None = None) -> Status:
        """Resize a pool. Returns once new replicas serve, or surplus ones have drained."""
        return self._wait(self._actor.scale.remote(replicas, pool))

    def reserve_trainer(self) -> dict[str, Any]:
        """Ray options for a task or actor that trains: a GPU, or a share. Held until `close`.

        Under `colocate`, each call gives the next of the replicas' GPUs.
        """
        gpus = self._wait(self._actor.gpus_to_lend.remote())
        unused = [gpu for gpu in gpus if gpu not in self._borrowed][:1]
        if gpus and not unused:
            raise FleetError(f"each of the replicas' {len(gpus)} GPU(s) already has a trainer")
        reserving = placement.reserve_trainer(self._plan, unused)
        options = self._trainer or self._resources.enter_context(reserving)
        self._borrowed += unused
        return options

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add the trainer's numbers to the record of the step in progress."""
        numbers = {name: _number(name, value) for name, value in metrics.items()}
        self._wait(self._actor.log.remote(numbers))

    def log_rewards(
        self, rollouts: Iterable[Rollout], rewards: Iterable[SupportsFloat | Reward | None]
    ) -> None:
        """Store each rollout's reward under its id."""
        self._wait(self._actor.log_rewards.remote(reward_lines(rollouts, rewards)))

    def status(self) -> Status:
        return self._wait(self._actor.status.remote())

    def close(self) -> None:
        """Record the step in progress, and stop all that `start` started."""
        self.__exit__(*sys.exc_info())  # in a `finally`, that is what ended the run

    @property
    def tokenizer(self) -> Any:
        """The model's, from transformers."""
        return self.tokenizer_of(None)

    @property
    def template(self) -> Template:
        """What turns the policy's text and chats into token ids."""
        return self._encoder_of(None).template

    @property
    def checkpoint(self) -> Path:
        """The folder of version 0's weights."""
        return fetch(self._plan.model)

    def tokenizer_of(self, pool: str | None) -> Any:
        """That of a pool's model."""
        return self._encoder_of(pool).tokenizer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            if "_publishing" in vars(self):
                self._publishing.close()
            self._resources.__exit__(*exception)  # which records why the run ended
        finally:
            self._coordinator = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._plan, self._coordinator, self.run_dir)

    @cached_property
    def _publishing(self) -> "Publishing":
        from fleet.cluster.publishing import Publishing  # which imports torch

        return Publishing(self._plan, self.run_dir, self._actor)

    def _encoder_of(self, pool: str | None) -> PromptEncoder:
        if pool is not None:
            known_pool(pool, self._plan.config.pools)
        return self._encoders.get(pool, self._encoders[None])

    def _context(self) -> int:
        """The longest sequence that any replica takes."""
        return max(replica.max_model_len or 0 for replica in self.status().replicas)

    def _call(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None,
        pool: str | None,
        tag: str | None,
        labels: Sequence[str] | None,
        images: Sequence[Collection[Any]] | None,
    ) -> tuple[Call, list[Given]]:
        """The call, and its prompts, which are still to be encoded."""
        sampling = Sampling() if sampling is None else sampling
        if tag is None:  # a judge's rollouts are not what the policy trains on
            tag = pool if pool in self._plan.config.frozen_pools else TRAIN_TAG
        if isinstance(prompts, str | Mapping):
            raise TypeError("prompts must be a list of prompts; wrap a single one in a list")
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        if not (isinstance(tag, str) and tag.isprintable() and 0 < len(tag) <= 64):
            raise ValueError(f"tag must be 1 to 64 printable characters, not {tag!r}")
        given = _at_most(MAX_ROLLOUTS // sampling.n, prompts)
        texts = () if labels is None else _labels(labels, len(given))
        return Call((), sampling, pool, tag, labels=texts), _paired(given, images)

    @property
    def _actor(self) -> ActorProxy[CoordinatorActor]:
        if self._coordinator is None:
            raise FleetError("the fleet is closed")
        return self._coordinator

    def _wait(self, reference: "ObjectRef[T]") -> T:
        return while_responsive(reference, self._actor)


def _number(name: object, value: Any) -> float:
    try:
        if isinstance(name, str) and isinstance(value, SupportsFloat):
            return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:  # as of a whole tensor
        raise TypeError(f"the metric {name!r} must be one number: {error}") from None
    raise TypeError(f"metrics map names to numbers, not {name!r} to {value!r:.100}")


def _labels(labels: Sequence[str], count: int) -> list[str]:
    fits = (isinstance(label, str) and len(label) <= MAX_LABEL_CHARS for label in labels)
    if isinstance(labels, str) or len(labels) != count or not all(fits):
        each = f"one string of up to {MAX_LABEL_CHARS:,} characters"
        raise ValueError(f"labels must have {each} for each prompt")
    return [label.encode(errors="replace").decode() for label in labels]  # as of an odd file name


def _paired(prompts: list[Any], images: Sequence[Collection[Any]] | None) -> list[Any]:
    if images is None:
        return [(prompt, ()) for prompt in prompts]
    if len(images) != len(prompts) or not all(isinstance(own, list | tuple) for own in images):
        raise ValueError("images must have a list of images for each prompt")
    return [*zip(prompts, images, strict=True)]


def _at_most(limit: int, items: Iterable[Any]) -> list[Any]:
    taken = list(islice(items, limit + 1))
    if len(taken) > limit:
        raise ValueError(f"one call is limited to {MAX_ROLLOUTS:,} rollouts or sequences")
    return taken
