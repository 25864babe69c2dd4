"""A trainer that can be resumed. A checkpoint is hidden until its weights are in service."""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fleet import ConfigError, Fleet, FleetError, PublishRejected, PublishReport
from fleet.config import Train
from fleet.recipes.algorithm import Example
from fleet.recipes.trainer.group import TrainerGroup
from fleet.runs import records
from fleet.runs.records import read_steps

logger = logging.getLogger(__name__)


class Checkpointing:
    def __init__(self, trainer: TrainerGroup, fleet: Fleet, settings: Train) -> None:
        self.steps = 0
        self._trainer, self._fleet, self._settings = trainer, fleet, settings
        self._folder = fleet.run_dir / records.CHECKPOINTS

    def latest(self) -> Path | None:
        return next(reversed(self._named("step-").values()), None)

    def resume(self) -> None:
        """Restore the latest checkpoint, if any, after finishing what a crash interrupted."""
        published = {step["step"] for step in read_steps(self._fleet.run_dir) if step["published"]}
        for old in self._named(".old-step-").values():
            shutil.rmtree(old)
        for step, hidden in self._named(".step-").items():
            if step in published:
                hidden.rename(hidden.with_name(hidden.name[1:]))
            else:
                shutil.rmtree(hidden)
        if checkpoint := self.latest():
            self.steps = self._trainer.restore(checkpoint)
            logger.info("resuming from %s", checkpoint)
        elif published:
            raise ConfigError(f"resume: {self._folder} holds no checkpoint")
        if self._fleet.status().version:
            self._trainer.publish()

    def evaluated(self) -> bool:
        """Whether the records hold an evaluation of the weights that `resume` restored."""
        saved = max(self._named("step-"), default=0)
        for step in read_steps(self._fleet.run_dir):
            if step["step"] > saved and any(name.startswith("eval_") for name in step["metrics"]):
                return True
            if step["step"] > saved and step["published"]:  # later steps had other weights
                break
        return False

    def update(self, examples: Sequence[Example], step: int) -> dict[str, float]:
        self.steps = step
        return self._trainer.update(examples, step)

    def publish(self) -> PublishReport:
        settings = self._settings
        if self.steps not in (1, settings.steps) and self.steps % settings.checkpoint_every:
            return self._trainer.publish()
        name = records.step_name(self._fleet.status().step)
        hidden = self._folder / f".{name}"
        try:
            self._trainer.save(hidden, self.steps)
        except FleetError:
            shutil.rmtree(hidden, ignore_errors=True)  # it may never have been made
            raise
        if not hidden.exists():
            raise FleetError(f"run_dir: the trainer's node does not share {self._folder}")
        try:
            report = self._trainer.publish()
        except PublishRejected:  # after any other failure, `resume` asks the step records
            shutil.rmtree(hidden)
            raise
        hidden.rename(self._folder / name)
        for old in list(self._named("step-").values())[: -settings.keep_checkpoints]:
            shutil.rmtree(old.rename(old.with_name(f".old-{old.name}")))
        return report

    def _named(self, prefix: str) -> dict[int, Path]:
        """The folders with this prefix, by step. A copy that a user renamed is left out."""
        pattern = re.compile(re.escape(prefix) + "([0-9]+)")
        matches = ((pattern.fullmatch(path.name), path) for path in self._folder.iterdir())
        return dict(sorted((int(match[1]), path) for match, path in matches if match))
