"""One trainer process as the source of weights: it exports what it holds, and sends that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from fleet.errors import PublishRejected
from fleet.models.model import fetch
from fleet.plan import Plan
from fleet.sync.blocks import Tally
from fleet.sync.export import Exporter, Part, reading
from fleet.sync.layout import Layout
from fleet.sync.manifest import Manifest, pattern_of
from fleet.sync.sender import Deliver, Sender
from fleet.sync.sharded import ShardedExporter, is_sharded
from fleet.sync.staging import Origin, Sent, Staging


class Prepared(NamedTuple):
    """One publish's weights, in one process."""

    weights: Any
    adapter: Manifest
    layout: Layout
    origin: Origin
    tally: Tally


class WeightSource:
    def __init__(
        self, plan: Plan, run_dir: Path, node: str, lay_out: Callable[[Manifest], Layout]
    ) -> None:
        frozen, trust = plan.config.weights.frozen, plan.trusts_remote_code
        self._exporter = Exporter(
            fetch(plan.model),
            plan.export_profile,
            frozen,
            trust_remote_code=trust,
            found_at=plan.model.found_at,
        )
        self._sharded = ShardedExporter(self._exporter)
        self._layout = lay_out(self._exporter.manifest)
        if self._layout.manifest != self._exporter.manifest:
            raise PublishRejected("this trainer's copy of the checkpoint has other tensors")
        self._sender = Sender(plan, run_dir, node)

    def prepare(self, weights: Any, *, adapter_only: bool = False) -> Prepared:
        """Of what `tensors_of` gives."""
        with reading():
            adapter = self._exporter.adapter_of(weights, alone=adapter_only)
        layout, shards = self._layout.extended(adapter, alone=adapter_only), None
        if is_sharded(weights):
            with reading():
                weights = dict(weights)  # joining adapters takes every rank, so it is done first
                shards = self._sharded.prepare(weights, layout.manifest)
        tally = Tally(layout, {} if adapter_only else self._exporter.tied)
        origin = Origin(self._sender.node, shards, adapter_only)
        return Prepared(weights, adapter, layout, origin, tally)

    def send(self, prepared: Prepared, staging: Staging, deliver: Deliver) -> Sent:
        """It fills the tally."""
        weights, _, layout, origin, tally = prepared
        exporting: AbstractContextManager[Iterator[Part]]
        if origin.shards is None:
            exporting, gathered = nullcontext(self._exporter.export(weights, layout.manifest)), []
        else:
            exporting, gathered = self._sharded.export(weights), self._sharded.gathered
        with exporting as parts:
            sent = self._sender.send(staging, layout, parts, tally, deliver)
        sent.gathered = set(map(pattern_of, gathered))
        return sent

    def close(self) -> None:
        self._sender.close()
