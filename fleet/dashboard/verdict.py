"""In words: at which step a run went wrong, on which replica, and after what."""

from collections.abc import Iterator
from typing import NamedTuple

from fleet.dashboard.incidents import HARMLESS
from fleet.dashboard.run import Run
from fleet.dashboard.schema import Incident, Row

TASKS_FAULT = {"prompt_too_long", "invalid_prompt", "reward_error"}
WRONG_OUTPUT = {"non_finite", "wrong_version"}
WORDS = {
    "non_finite": "non-finite",
    "prompt_too_long": "refused as too long",
    "invalid_prompt": "refused as invalid",
    "timeout": "timed out",
    "replica_lost": "lost with their replica",
    "wrong_version": "labelled with a wrong version",
    "engine_error": "ended by the engine",
    "reward_error": "failed in their reward",
}
NAMED = 3


class Verdict(NamedTuple):
    level: str
    """good, warning, bad or empty."""
    headline: str
    step: int | None
    details: list[str]


def judge(run: Run) -> Verdict:
    """Wrong output comes first, then other errors, then incidents, and then the task's own."""
    faulty = [row for row in run.failing if row.errors.keys() - TASKS_FAULT]
    gravest = [row for row in faulty if row.errors.keys() & WRONG_OUTPUT] or faulty
    trouble = [incident for incident in run.incidents if incident.kind not in HARMLESS]
    turns = [i for i in run.incidents if i.kind in ("halted", "run_opened")]
    halt = turns[-1] if turns and turns[-1].kind == "halted" else None
    stillborn = run.state == "finished" and not run.rows
    step: int | None = None
    if gravest:
        level, headline, step = "bad", describe(gravest[0]), gravest[0].step
    elif trouble:
        level = "bad" if halt or stillborn else "warning"
        headline, step = _at(trouble[0]), trouble[0].step
    elif run.failing:
        level, headline, step = "warning", describe(run.failing[0]), run.failing[0].step
    elif run.rows:
        steps, rollouts = (
            _count(len(run.rows), "step"),
            _count(run.totals["all"]["rollouts"], "rollout"),
        )
        level, headline = (
            "good",
            f"no {'training ' * bool(run.tagged)}errors in {steps} and {rollouts}",
        )
    elif stillborn:
        level, headline = "warning", "the run was closed before its first step; see its logs"
    else:
        level, headline = "empty", "no step has ended yet"
    details = [*_around(run, gravest or run.failing, faulty, trouble)]
    if halt and _at(halt) != headline:
        details.append(f"At {_at(halt)}")
    details += _elsewhere(run)
    return Verdict("warning" if level == "good" and details else level, headline, step, details)


def describe(row: Row) -> str:
    faults = {kind: n for kind, n in row.errors.items() if kind not in TASKS_FAULT}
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
    counts = {
        name: count
        for name, failed in row.failed.items()
        if (count := sum(n for kind, n in failed.errors.items() if kind not in TASKS_FAULT))
    }
    worst = sorted(counts, key=lambda name: -counts[name])
    if [*counts.values()] == [total]:
        return [f"all on {worst[0]}"]
    if len(worst) > NAMED:
        return [f"on {len(worst)} replicas", f"most on {worst[0]}"]
    return [" and ".join(f"{counts[name]:,} on {name}" for name in worst)] if worst else []


def _around(
    run: Run, failing: list[Row], faulty: list[Row], trouble: list[Incident]
) -> Iterator[str]:
    later = trouble[1:]
    if failing:
        first, last = failing[0], failing[-1]
        later = [incident for incident in trouble if incident.step > first.step]
        if faulty and faulty[0] is not first:
            yield f"Other errors began earlier, at {describe(faulty[0])}"
        for incident in [i for i in trouble if i.step < first.step][-1:]:
            yield f"Before that, {_at(incident)}"
        for incident in [i for i in trouble if i.step == first.step][:1]:
            yield f"In that step, {incident.text}"
        if last is not first:
            share = f"{len(failing):,} of {len(run.rows):,} steps"
            yield f"{share} had such errors. The latest is {describe(last)}"
        if clean := run.rows[-1].step - last.step:
            yield f"The {_count(clean, 'step')} since had no such error."
    elif trouble and run.rows:
        yield f"No rollout had failed by the end of step {run.rows[-1].step}."
    if later and later[-1].kind != "halted":
        yield f"The latest incident is {_at(later[-1])}"


def _elsewhere(run: Run) -> Iterator[str]:
    for tag, first in run.tagged.items():
        failed = _count(run.totals["tagged_errors"][tag], "rollout")
        yield f"Under the tag {tag}, {failed} failed, the first in step {first}."
    if retried := run.totals["retried"]:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in retried.items())
        yield f"Attempts that were tried again: {kinds}."
    if damage := run.damage:
        yield f"{_count(len(damage), 'damaged line')} could not be counted. See {damage[0]}"


def _at(incident: Incident) -> str:
    return f"step {incident.step}: {incident.text}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
