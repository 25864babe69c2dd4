"""In words: at which step a run went wrong, on which replica, and after what."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fleet.dashboard.records import HARMLESS, Failure, Incident, Row
from fleet.dashboard.run import Run
from fleet.runs.records import EVAL_TAG, TRAIN_TAG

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
    "crashed_engine": "crashed their engine",
    "reward_error": "failed in their reward",
}
TAGS = {TRAIN_TAG: "rollouts", EVAL_TAG: "held-out rollouts"}
NAMED = 3
# If such a metric is not finite, training has diverged. Any other may be the mean of no values.
VITAL = re.compile(r"(?<![a-z])kl|grad|loss|entropy", re.IGNORECASE)


class Verdict(NamedTuple):
    level: str
    """good, warning, bad or empty."""
    headline: str
    step: int | None
    details: list[str]


def judge(run: Run) -> Verdict:
    """Wrong numbers come first, then other errors, then incidents, and then the task's own."""
    faulty = [failure for failure in run.failing if failure.errors.keys() - TASKS_FAULT]
    wrong = [failure for failure in faulty if failure.errors.keys() & WRONG_OUTPUT]
    diverged = next((row for row in run.non_finite if any(map(VITAL.search, _nulls(row)))), None)
    trouble = [incident for incident in run.incidents if incident.kind not in HARMLESS]
    turns = [i for i in run.incidents if i.kind in ("halted", "run_opened")]
    halt = turns[-1] if turns and turns[-1].kind == "halted" else None
    closed_early = run.state == "finished" and not run.rows
    step: int | None = None
    trends = sorted(run.trends.current.values())
    details = [*_around(run, wrong or faulty or run.failing, faulty, trouble)]
    if diverged and not (wrong and wrong[0].step <= diverged.step):
        level, headline, step = "bad", _describe_metrics(run, diverged), diverged.step
        details = [*_around_divergence(diverged, wrong or run.failing, trouble)]
    elif faulty:
        first = (wrong or faulty)[0]
        level, headline, step = "bad", describe(first), first.step
    elif trouble:
        level = "bad" if halt or closed_early else "warning"
        headline, step = _at(trouble[0]), trouble[0].step
    elif run.failing:
        level, headline, step = "warning", describe(run.failing[0]), run.failing[0].step
    elif run.non_finite:
        row = run.non_finite[0]
        level, headline, step = "warning", _describe_metrics(run, row), row.step
    elif run.latest:
        steps, rollouts = _count(_steps(run), "step"), run.totals["all"]["rollouts"]
        level, headline = "good", f"no errors in {steps} and {_count(rollouts, 'rollout')}"
        if trends:
            details.append(f"There were {headline}.")
            step, words = trends.pop(0)
            headline = f"{words} (since step {step})"
    elif closed_early:
        level, headline = "warning", "the run was closed before its first step; see its logs"
    else:
        level, headline = "empty", "no step has ended yet"
    if halt and _at(halt) != headline:
        details.append(f"At {_at(halt)}")
    details += (f"Warning: {trend.words} (since step {trend.step})." for trend in trends)
    details += _elsewhere(run, diverged, headline)
    return Verdict("warning" if level == "good" and details else level, headline, step, details)


def describe(row: Failure) -> str:
    faults = {kind: n for kind, n in row.errors.items() if kind not in TASKS_FAULT}
    total = sum((kinds := faults or row.errors).values())
    what = "failed" if len(kinds) > 1 else next(WORDS.get(kind, kind) for kind in kinds)
    rollouts = TAGS.get(row.tag, f"rollouts tagged {row.tag}")
    of = max(total, row.rollouts)
    parts = [f"{total:,} of {of:,} {rollouts} {what} ({total / of:.1%})"]
    if len(kinds) > 1:
        parts.append(by_kind(kinds))
    if faults:
        parts += [*_where(row, total), _after(row.version)]
    others = {kind: count for kind, count in row.errors.items() if kind not in kinds}
    return f"step {row.step}: " + ", ".join(parts) + f"; also {by_kind(others)}" * bool(others)


def by_kind(errors: Mapping[str, int]) -> str:
    kinds = sorted((-count, WORDS.get(kind, kind)) for kind, count in errors.items() if count)
    return " and ".join(f"{-count:,} {words}" for count, words in kinds)


def _describe_metrics(run: Run, row: Row) -> str:
    names = sorted(_nulls(row), key=lambda name: not VITAL.search(name))
    what = " and ".join(names[:NAMED]) + f" and {len(names) - NAMED} more" * (len(names) > NAMED)
    parts = [f"the trainer's {what} {'is' if len(names) == 1 else 'are'} non-finite"]
    flags = row.served if isinstance(row.served, str) else "1" * row.served
    if served := [name for name, flag in zip(run.replicas, flags, strict=False) if int(flag)]:
        source = " and ".join(served) if len(served) <= NAMED else f"{len(served)} replicas"
        parts.append(f"on rollouts from {source}")
    return f"step {row.step}: " + ", ".join([*parts, _after(row.version)])


def _nulls(row: Row) -> list[str]:
    return [name for name, value in row.metrics.items() if value is None]


def _after(version: int) -> str:
    return f"after the reload to version {version}" if version else "before any reload"


def _where(row: Failure, total: int) -> list[str]:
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
    run: Run, failing: list[Failure], faulty: list[Failure], trouble: list[Incident]
) -> Iterator[str]:
    later = trouble[1:]
    if failing and run.latest:
        first, last = failing[0], failing[-1]
        later = [incident for incident in trouble if incident.step > first.step]
        if faulty and faulty[0].step < first.step:
            yield f"Other errors began earlier, at {describe(faulty[0])}"
        yield from _leading_to(first.step, trouble)
        if last.step != first.step:
            share = f"{len({failure.step for failure in failing}):,} of {_steps(run):,} steps"
            yield f"{share} had such errors. The latest is {describe(last)}"
        if clean := run.latest.step - last.step:
            yield f"The {f'{clean:,} steps' if clean > 1 else 'step'} since had no such error."
    elif trouble and run.rows:
        yield f"No rollout had failed by the end of step {run.rows[-1].step}."
    if later and later[-1].kind != "halted":
        yield f"The latest incident is {_at(later[-1])}"


def _around_divergence(row: Row, failing: list[Failure], trouble: list[Incident]) -> Iterator[str]:
    yield from _leading_to(row.step, trouble)
    yield f"Rollouts failed at {describe(failing[0])}" if failing else "No rollout has failed."


def _leading_to(step: int, trouble: list[Incident]) -> Iterator[str]:
    for incident in [i for i in trouble if i.step < step][-1:]:
        yield f"Before that, {_at(incident)}"
    for incident in [i for i in trouble if i.step == step and i.kind != "halted"][:1]:
        yield f"In that step, {incident.text}"


def _elsewhere(run: Run, diverged: Row | None, headline: str) -> Iterator[str]:
    for tag, errors in run.tagged.items():
        first = next((failure for failure in run.failing if failure.tag == tag), None)
        if first and describe(first) != headline:
            failed = _count(errors.total(), "rollout")
            yield f"Under the tag {tag}, {failed} failed, the first at {describe(first)}"
    if run.non_finite:
        if (words := _describe_metrics(run, diverged or run.non_finite[0])) != headline:
            yield f"At {words}"
        if len(run.non_finite) > 1:
            steps, last = len(run.non_finite), run.non_finite[-1].step
            yield f"The trainer logged a non-finite value in {steps:,} steps, last in step {last}."
    if retried := run.totals["retried"]:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in retried.items())
        yield f"Attempts that were tried again: {kinds}."
    disk = [incident for incident in run.incidents if incident.kind in ("disk_low", "disk_freed")]
    if disk and disk[-1].kind == "disk_low" and _at(disk[-1]) != headline:
        yield f"Since {_at(disk[-1])}"
    if damage := run.damage:
        yield f"{_count(len(damage), 'damaged line')} could not be counted. See {damage[0]}"


def _steps(run: Run) -> int:
    return len(run.rows) + bool(run.open_step)


def _at(incident: Incident) -> str:
    return f"step {incident.step}: {incident.text}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
