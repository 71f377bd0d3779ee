"""Every method on the recorded and the busy victims, with the published figures beside the new ones."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from detector.interface import Episode
from detector.settings import LearnerOptions
from notation import InputError
from testbed.commands.reproduce.decentralized import arms, comparison, output, windows
from testbed.commands.reproduce.decentralized.comparison import measures
from testbed.engine.models import use_one_thread
from testbed.results.csv_and_latex import Row
from testbed.system.progress import Progress

# For each method and episode (None if it has none), the (H, T) scores of each seed, up to the last window.
Scores = dict[tuple[str, int | None], list[np.ndarray]]

OURS = "Default detector"
BASELINES: dict[str, comparison.Method] = {
    "Any flow": comparison.any_flow,
    "Boosting": comparison.boosting,
    "Boosting, no holdout": partial(comparison.boosting, calibrated=False),
    "Boosting, published": lambda grid, start: comparison.boosting(windows.narrow(grid), start),
}
_CHECKS = {"recorded": "Any flow", "busy": "Boosting"}  # what the default detector must match in each test
_DEFAULT = LearnerOptions()


def published() -> dict[tuple[str, int | None, str], Row]:
    """Tables III to VI of the thesis, by arm, episode and host ("" for all). Its ROC-AUC is balanced accuracy."""
    lines = Path(__file__).with_name("published.csv").read_text("utf-8").splitlines()
    return {
        (row.pop("arm"), int(row.pop("episode")), row.pop("host")): {f"published_{k}": float(row[k]) for k in row}
        for row in csv.DictReader(lines)
    }


def reproduce(
    files: Sequence[Path], out: Path, progress: Progress, *, seeds: int = 5, options: LearnerOptions = _DEFAULT
) -> Row:
    """Run every method, write tables, figures and metrics.json into `out`, and return the metrics."""
    progress("Reading the flows", 0.0)
    use_one_thread()
    flows, described = windows.read(files)
    where, tables, runs = ", ".join(map(str, files)), dict[str, list[Row]](), list[Row]()
    for number, (test, table) in enumerate({"recorded": flows, "busy": windows.busy_victims(flows)}.items()):
        grid = windows.summarise(table, where)
        _require_both_labels(grid, where)
        scores: Scores = defaultdict(list)
        jobs = list(_jobs(grid, seeds, options))
        for done, (name, job) in enumerate(jobs):
            progress(f"{test.capitalize()} victims: {name}", (number + done / len(jobs)) / 2)
            for episode, found in job():
                scores[name, episode].append(found)
        pooled = {key: [_pooled(grid, found) for found in scores[key]] for key in scores}
        runs += [
            {"test": test, "arm": name, "episode": episode, "seed": seed} | row
            for (name, episode), rows in pooled.items()
            for seed, row in enumerate(rows)
        ]
        thesis = published() if test == "recorded" else {}
        tables[test] = [
            {"arm": name} | _mean(rows) | {"published_f1": thesis.get((name, episode, ""), {}).get("published_f1")}
            for (name, episode), rows in pooled.items()
            if episode in (None, arms.EPISODES)
        ]
        tables[f"{test}_paired"] = list(_paired(grid, scores))
        if thesis:
            tables["system"] = [
                {"arm": name, "episode": episode} | _beside(_mean(rows), thesis.get((name, episode, ""), {}))
                for (name, episode), rows in pooled.items()
            ]
            tables |= {"hosts": _per_host(grid, scores, thesis)} | _describe(grid)
        del grid, scores
    matched = sum(file["published"] for file in described)
    whole = matched == len(described) == len(windows.SHA256)
    metrics = {
        "study": "decentralized",
        "data": "published" if whole else "sample",
        "data_note": "On the four published files (SHA-256 matches)."
        if whole
        else f"A sample, not a reproduction: by SHA-256, it has {matched} of the 4 published files, "
        f"and {len(described) - matched} besides.",
        "measures_note": output.MEASURES_NOTE,
        "summary": [
            output.verdict(test, row)
            for test, baseline in _CHECKS.items()
            for row in tables[f"{test}_paired"]
            if row["baseline"] == baseline
        ],
        "files": described,
        "seeds": seeds,
        "features": {"published": list(windows.PUBLISHED), "wide": list(windows.WIDE)},
        "settings": {OURS: options.model_dump()},
        "tables": {name: tables[name] for name in output.TABLES},
        "runs": runs,
    }
    output.write(metrics, out)
    progress("Done", 1.0)
    return metrics


def _require_both_labels(grid: Episode, where: str) -> None:
    (first, _), *_, (last, end) = comparison.folds(grid)
    for part, (start, stop) in {"first 30%": (0, int(comparison.FITTED * first)), "last 20%": (last, end)}.items():
        stretch = windows.cut(grid, start, stop)
        present = stretch.label[stretch.windows[..., 0] > 0]
        if present.all() or not present.any():
            lacking = "benign" if present.all() else "attack"
            raise InputError(f"{where}: the {part} of the time has no {lacking} window with a flow; {windows.FIX}")


def _jobs(grid: Episode, seeds: int, options: LearnerOptions) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each job gives (episode, scores) pairs."""

    def arm(name: str, seed: int) -> Any:
        return enumerate(arms.train(name, windows.narrow(grid), comparison.folds(grid)[-1][0], seed), 1)

    def chained(method: comparison.Method) -> Any:
        return [(None, comparison.chain(method, grid))]

    yield from ((name, partial(arm, name, seed)) for name in arms.ARMS for seed in range(seeds))
    for seed in range(seeds):
        yield OURS, partial(chained, partial(comparison.default_detector, seed=seed, options=options))
    yield from ((name, partial(chained, method)) for name, method in BASELINES.items())


def _last_fifth(grid: Episode, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    start, end = comparison.folds(grid)[-1]
    return scores[:, start - end :], grid.label[:, start:]


def _pooled(grid: Episode, scores: np.ndarray) -> Row:
    (scores, label), attacked = _last_fifth(grid, scores), grid.label.any(axis=1)
    others = {"all_hosts": measures(scores, label), "union": measures(scores.max(axis=0), label.max(axis=0))}
    return measures(scores[attacked], label[attacked]) | {
        f"{key}_{scope}": row[key] for scope, row in others.items() for key in ("f1", "fpr")
    }


def _mean(rows: Sequence[Row]) -> Row:
    """Over the seeds in which a measure is defined."""
    values = {key: [row[key] for row in rows if row[key] is not None] for key in rows[0]}
    means = {key: float(np.mean(found)) if found else None for key, found in values.items()}
    return {"runs": len(rows), **means, "f1_sd": float(np.std(values["f1"], ddof=1)) if values["f1"][1:] else None}


def _beside(row: Row, thesis: Row) -> Row:
    both = row | thesis
    return {key: both[key] for name in row for key in (name, f"published_{name}") if key in both}


def _per_host(grid: Episode, scores: Scores, thesis: dict[Any, Row]) -> list[Row]:
    return [
        {"arm": name, "episode": episode, "host": grid.names[host]}
        | _beside(
            _mean([measures(*(part[host] for part in _last_fifth(grid, found))) for found in seeds]),
            thesis.get((name, episode, grid.names[host]), {}),
        )
        for (name, episode), seeds in scores.items()
        for host in np.flatnonzero(grid.label.any(axis=1)).tolist()
    ]


def _describe(grid: Episode) -> dict[str, list[Row]]:
    attacks = grid.label.sum(axis=1).tolist()
    counts = {
        "Destination addresses": (len(attacks), 47),
        "Addresses under attack": (sum(map(bool, attacks)), 10),
        "Windows": (grid.label.shape[1], 28_492),
        "Benign host-windows": (grid.label.size - sum(attacks), 1_286_131),
        "Attack host-windows": (sum(attacks), 52_993),
    }
    return {
        "data": [{"count": name, "here": here, "published": there} for name, (here, there) in counts.items()],
        "attacks": [{"host": name, "attack_windows": n} for name, n in zip(grid.names, attacks, strict=True) if n],
    }


def _paired(grid: Episode, scores: Scores) -> Iterator[Row]:
    folds = comparison.folds(grid)
    for stretch, start in {"last 20%": folds[-1][0], "last 60%": folds[0][0]}.items():
        label = grid.label[:, start:]
        alerts = {name: np.stack(scores[name, None])[..., -label.shape[1] :] > 0 for name in (OURS, *BASELINES)}
        f1 = {name: comparison.mean_f1(alerts[name], label) for name in alerts}
        for name in BASELINES:
            low, high = comparison.f1_interval(alerts[OURS], alerts[name], label)
            row = {"baseline": name, "stretch": stretch, "f1_default": f1[OURS], "f1_baseline": f1[name]}
            yield row | {"difference": f1[OURS] - f1[name], "low": low, "high": high}
