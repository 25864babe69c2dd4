"""In words: at which step a run went wrong, on which replica, and after what."""

from collections.abc import Iterator
from typing import NamedTuple

from fleet.dashboard.incidents import HARMLESS
from fleet.dashboard.run import Run
from fleet.dashboard.schema import Incident, Row

PROMPTS_FAULT = {"prompt_too_long", "invalid_prompt"}
WORDS = {
    "non_finite": "non-finite",
    "prompt_too_long": "refused as too long",
    "invalid_prompt": "refused as invalid",
    "timeout": "timed out",
    "replica_lost": "lost with their replica",
    "wrong_version": "labelled with a wrong version",
    "engine_error": "ended by the engine",
}
NAMED = 3


class Verdict(NamedTuple):
    level: str
    """good, warning, bad or empty."""
    headline: str
    step: int | None
    details: list[str]


def judge(run: Run) -> Verdict:
    """The fleet's own errors come first, then incidents that cost no rollout, then bad prompts."""
    faulty = [row for row in run.failing if row.errors.keys() - PROMPTS_FAULT]
    trouble = [incident for incident in run.incidents if incident.kind not in HARMLESS]
    stopped = bool(trouble) and trouble[-1].kind == "halted"
    if faulty:
        level, headline, step = "bad", describe(faulty[0]), faulty[0].step
    elif trouble:
        level, headline, step = "bad" if stopped else "warning", _at(trouble[0]), trouble[0].step
    elif run.failing:
        level, headline, step = "warning", describe(run.failing[0]), run.failing[0].step
    elif run.rows:
        rollouts = _count(run.totals["all"]["rollouts"], "rollout")
        level, headline, step = (
            "good",
            f"no errors in {_count(len(run.rows), 'step')} and {rollouts}",
            None,
        )
    else:
        level, headline, step = "empty", "no step has ended yet", None
    details = [*_since(run, faulty or run.failing, trouble, headline), *_elsewhere(run)]
    if level == "good" and details:
        level = "warning"
    return Verdict(level, headline, step, details)


def describe(row: Row) -> str:
    faults = {kind: n for kind, n in row.errors.items() if kind not in PROMPTS_FAULT}
    total = sum((kinds := faults or row.errors).values())
    named = {WORDS.get(kind, kind): count for kind, count in kinds.items()}
    what = next(iter(named)) if len(named) == 1 else "failed"
    parts = [
        f"{total:,} of {row.rollouts:,} rollouts {what} ({total / max(total, row.rollouts):.1%})"
    ]
    if len(named) > 1:
        parts.append(" and ".join(f"{count:,} {words}" for words, count in named.items()))
    if faults:
        parts += _where(row, total)
        parts.append(
            f"after the reload to version {row.version}" if row.version else "before any reload"
        )
    return f"step {row.step}: " + ", ".join(parts)


def _where(row: Row, total: int) -> list[str]:
    counts = {name: sum(failed.errors.values()) for name, failed in row.failed.items()}
    worst = sorted(counts, key=lambda name: -counts[name])
    if [*counts.values()] == [total]:
        return [f"all on {worst[0]}"]
    if len(worst) > NAMED:
        return [f"on {len(worst)} replicas", f"most on {worst[0]}"]
    return [" and ".join(f"{counts[name]:,} on {name}" for name in worst)] if worst else []


def _since(run: Run, failing: list[Row], trouble: list[Incident], headline: str) -> Iterator[str]:
    if not failing:
        yield from ["No rollout has failed."] * bool(trouble and run.rows)
    else:
        first, last = failing[0], failing[-1]
        if trouble and trouble[0].step < first.step:
            before = [incident for incident in trouble if incident.step < first.step][-1]
            yield f"Before that, {_at(before)}"
        yield from (
            f"In that step, {i.text}" for i in [i for i in trouble if i.step == first.step][:1]
        )
        if last is not first:
            share = f"{len(failing):,} of {len(run.rows):,} steps"
            yield f"{share} had such errors. The latest is {describe(last)}"
        if clean := run.rows[-1].step - last.step:
            yield f"The {_count(clean, 'step')} since had none."
    if trouble and trouble[-1].kind == "halted" and _at(trouble[-1]) != headline:
        yield f"At {_at(trouble[-1])}"
    elif trouble and (trouble[-1].step > failing[0].step if failing else len(trouble) > 1):
        yield f"The latest incident is {_at(trouble[-1])}"


def _elsewhere(run: Run) -> Iterator[str]:
    for tag, count in run.totals["tagged_errors"].items():
        if count:
            yield f"Under the tag {tag}, {_count(count, 'rollout')} failed."
    if damage := run.damage:
        yield f"{_count(len(damage), 'damaged line')} could not be counted. See {damage[0]}"


def _at(incident: Incident) -> str:
    return f"step {incident.step}: {incident.text}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
