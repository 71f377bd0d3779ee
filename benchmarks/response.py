"""Rules against the learned policy on 100 attacks of defend.yaml: python -m benchmarks.response [CASE...]

It prints rows for docs/findings/response.md. The rules were tuned on seed 1000, and this is seed 1.
"""

import sys
import tempfile
from pathlib import Path

import testbed

NO_DETECTOR = {"detectors.run": ["always"]}
SYMPTOMS = {
    "detectors.run": [f"{Path(__file__).with_name('symptoms.py')}:Symptoms"],
    "detectors.thresholds": {"Symptoms": 0},
}
ALWAYS = {"close_idle": {"idle": "2s"}, "limit_new": {"limit": "4/s"}, "block_source": {}, "block_class": {}}


def table(detector, *rows):
    return [{"when": detector, "reason": reason, "action": action, "for": length} for reason, action, length in rows]


CASES = {"none": NO_DETECTOR}
for action, means in ALWAYS.items():
    CASES[f"always {action}"] = NO_DETECTOR | {"response": {"when": "always", "action": action, **means}}
    CASES[f"cusum_pooled {action}"] = {
        "detectors.run": ["cusum_pooled"],
        "response": {"when": "cusum_pooled", "action": action, "for": "30s"},
    }
CASES["novelty_pooled table"] = {
    "response": table(
        "novelty_pooled",
        ("TCP 80, with no answer", "close_idle", "30s"),
        ("UDP", "block_class", "24s"),
        ("sent under", "block_class", "30s"),
    )
}
CASES["Symptoms table"] = SYMPTOMS | {
    "response": table(
        "Symptoms",
        ("held", "close_idle", "3s"),
        ("stranger", "block_source", "36s"),
        ("datagrams", "block_class", "27s"),
        ("repeated", "block_class", "33s"),
    )
}
for policy in ("ppo_dgi", "ppo"):
    for seed in range(3):
        CASES[f"{policy} {seed}"] = NO_DETECTOR | {"response": {"policy": policy}, "detectors.training.seed": seed}


def main():
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            experiment = testbed.load("defend", "duration=6000s").change(CASES[case])
            service = experiment.run("simulate", Path(folder, "run"), quiet=True).metrics["service"]
        shares = f"{service['served_under_attack']:.1%} | {service['served_without_attack']:.2%}"
        print(f"| {case} | {shares} | {sum(service['failed'].values()):,} |", flush=True)


if __name__ == "__main__":
    main()
