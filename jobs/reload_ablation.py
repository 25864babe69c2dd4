"""Two RL jobs that differ only in whether a reload rebuilds the MoE kernel.

python jobs/reload_ablation.py configs/nvfp4_etp4_cpu.yaml [--poison] [key=value ...]

The guards record what they see, and do not act on it. See docs/serve-quantized-models.md.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table


def run(config, overrides, worker, folder):
    settings = ["guards=record", f"engine.worker_cls=ablation_worker.{worker}", f"run_dir={folder}"]
    command = [sys.executable, "-m", "fleet", "run", config, "train.steps=5", *overrides, *settings]
    path = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    status = subprocess.run(command, env=environment).returncode  # its waits have deadlines
    # A side may fail in training, which is a result. One that never served is not.
    if status not in (0, 1) or not read(folder / "steps.jsonl"):
        sys.exit(status or 1)


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def summarize(folder):
    steps, events = read(folder / "steps.jsonl"), read(folder / "events.jsonl")
    fired = [e["step"] for e in events if e["event"] == "audited" and e["violation_count"]]
    drift = [step["metrics"].get("mismatch_kl") for step in steps]
    return {
        "Steps completed": str(sum(event["event"] == "published" for event in events)),
        "Non-finite rollouts, by step": ", ".join(
            f"{s['non_finite']}/{s['rollouts']}" for s in steps
        ),
        "Logprob drift (KL), by step": ", ".join(
            "-" if kl is None else f"{kl:.4f}" for kl in drift
        ),
        "The audit fired": f"at the reload that ends step {fired[0]}" if fired else "never",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--poison", action="store_true", help="CPU only: NaN in released storage")
    parser.add_argument(
        "--runs", type=Path, default=f"runs/ablation-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    arguments = parser.parse_intermixed_args()

    sides = {"kept": "Keeping", "rebuilt": "Poisoning" if arguments.poison else "Rebuilding"}
    results = {}
    for side, worker in sides.items():
        folder = arguments.runs.resolve() / side
        run(arguments.config, arguments.overrides, worker, folder)
        results[side] = summarize(folder)

    table = Table("", "Kernel kept", "Kernel rebuilt", box=None)
    for row in results["kept"]:
        table.add_row(row, results["kept"][row], results["rebuilt"][row])
    Console(width=140).print(table)
    print(f"Released storage was {'poisoned with NaN' if arguments.poison else 'left as it was'}.")
    print("On a CPU, the captured path is a callable bound at warm-up, not a CUDA graph.")
    print(f"To see them side by side: fleet dashboard {arguments.runs}")


if __name__ == "__main__":
    main()
