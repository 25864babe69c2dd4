"""A line per step."""

from collections import Counter

from fleet.train.grpo import Step


def print_step(step: Step, *, of: int) -> None:
    rollouts, report = step.batch.rollouts, step.report
    errors = Counter(f"{r.error} on {r.replica or 'no replica'}" for r in rollouts if r.error)
    parts = [
        f"step {step.number:{len(str(of))}}/{of}",
        f"reward {step.metrics['reward_mean']:.2f}",
        f"kl {step.metrics['mismatch_kl']:.4f}",
        f"errors {errors.total()}/{len(rollouts)}",
        f"version {report.version} on {len(report.replicas)} replica(s)"
        f" in {sum(report.seconds.values()):.1f} s",
        *(f"[{count} {what}]" for what, count in errors.items()),
    ]
    print("  ".join(parts), flush=True)
