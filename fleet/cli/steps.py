"""A line per step."""

from collections import Counter

from fleet.plan import Plan
from fleet.train.grpo import Step


class StepPrinter:
    def __init__(self, plan: Plan) -> None:
        self._steps = plan.config.train.steps if plan.config.train else 0
        self._replicas = [name for pool in plan.pools for name in pool.replicas]

    def __call__(self, step: Step) -> None:
        rollouts, report = step.batch.rollouts, step.report
        errors = Counter(f"{r.error} on {r.replica or 'no replica'}" for r in rollouts if r.error)
        parts = [
            f"step {report.step:{len(str(self._steps))}}/{self._steps}",
            f"reward {step.metrics['reward_mean']:.2f}",
            f"kl {step.metrics['mismatch_kl']:.4f}",
            f"errors {errors.total()}/{len(rollouts)}",
            f"version {report.version} in {sum(report.seconds.values()):.1f} s",
            *(f"[{count} {what}]" for what, count in errors.items()),
            *(
                f"[{name} is out of service]"
                for name in self._replicas
                if name not in report.replicas
            ),
        ]
        print("  ".join(parts), flush=True)
