"""A line per step, and one per evaluation."""

from collections import Counter

from fleet.recipes.grpo import Evaluation, Step


def print_progress(progress: Step | Evaluation, *, of: int) -> None:
    episodes, metrics = progress.episodes, progress.metrics
    failed = (episode.rollout for episode in episodes if episode.rollout.error)
    errors = Counter(f"{r.error} on {r.replica or 'no replica'}" for r in failed)
    if failures := [episode.reward_failure for episode in episodes if episode.reward_failure]:
        errors[f"in the reward, the first with {failures[0]!r:.200}"] = len(failures)
    reward, counts = (
        f"reward {metrics['reward_mean']:.2f}",
        f"errors {errors.total()}/{len(episodes)}",
    )
    if cut_off := metrics["cut_off_fraction"]:
        reward += f"  cut off {cut_off:.0%}"
    if isinstance(progress, Evaluation):
        parts = [f"held out, after {progress.after} steps", reward, counts]
    else:
        report = progress.report
        parts = [
            f"step {progress.number:{len(str(of))}}/{of}",
            reward,
            f"kl {metrics['mismatch_kl']:.4f}",
            counts,
            f"version {report.version} on {len(report.replicas)} replica(s)"
            f" in {sum(report.seconds.values()):.1f} s",
        ]
    print(*parts, *(f"[{count} {what}]" for what, count in errors.items()), sep="  ", flush=True)
