"""Detectors compared over repeats of one experiment: intervals, and a verdict against the baseline.

A *run* here is what its metrics.json holds, with its Scenario under "settings".
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit
from scipy.stats import permutation_test

from testbed.metrics.detection import attack_figures, false_alert_figures
from testbed.metrics.limit import limits

Run = dict[str, Any]
_LEAST_GAIN = 0.02  # or the milliseconds of gossip would part two detectors that alert in the same window


def compare(runs: Sequence[Run]) -> dict[str, Any]:
    if not runs:
        return {"baseline": None, "detectors": {}}
    settings, names = runs[0]["settings"].detectors, list(runs[0]["detectors"])
    baseline = settings.baseline if settings.baseline in names else names[-1]
    detectors = {name: _pooled(runs, name) for name in names}
    for name, entry in detectors.items():
        if name == baseline:
            entry |= {"sooner": None, "sooner_interval": None, "verdict": "baseline"}
        else:
            entry |= _sooner(runs, name, baseline)
            entry["verdict"] = _verdict(entry, detectors[baseline], _chance(runs, name, baseline))
    return {"baseline": baseline, "detectors": detectors, "optimal_cusum_s": limits(runs[0]["settings"])}


def interval(values: np.ndarray, seeds: np.ndarray, least_variance: float = 0.0) -> list[float] | None:
    """95% for the mean of runs whose (runs, factors) seeds may be crossed.

    Runs that share a traffic seed or a model are not independent, so each factor adds the variance of its
    own means, with Welch's degrees of freedom. That counts their interaction twice, which errs on the wide side.
    """
    terms = []
    for factor in seeds.T:
        if len(means := [values[factor == level].mean() for level in np.unique(factor)]) > 1:
            terms.append((np.var(means, ddof=1) / len(means), len(means) - 1))
    if not terms:
        return None
    variance = sum(term for term, _ in terms)
    freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms) if variance else terms[0][1]
    half = stdtrit(freedom, 0.975) * math.sqrt(max(variance, least_variance))
    return [float(values.mean() - half), float(values.mean() + half)]


def _seeds(run: Run) -> tuple[int, int]:
    """Of its attacks and of its models. Another seed of a replay brings new attacks only if they are generated."""
    scenario = run["settings"]
    return scenario.seed if scenario.attacks or not scenario.replays else 0, scenario.detectors.training.seed


def _pooled(runs: Sequence[Run], name: str) -> dict[str, Any]:
    """One detector's figures over all the runs."""
    results, scenario = [run["detectors"][name] for run in runs], runs[0]["settings"]
    entry = attack_figures([attack for result in results for attack in result["per_attack"]])
    means = {attack: own["time_to_detect_s"] for attack, own in entry["per_name"].items() if own["attacks"]}
    timed = [run for run in runs if run["detectors"][name]["time_to_detect_s"] is not None]
    times = np.array([run["detectors"][name]["time_to_detect_s"] for run in timed])
    spread = interval(times, np.array([*map(_seeds, timed)]).reshape(-1, 2))
    if spread:  # runs may hold different numbers of attacks, and the mean is over attacks
        spread = [max(end + entry["time_to_detect_s"] - times.mean(), 0) for end in spread]
    entry |= {
        "by_attack": means,
        "geometric_mean_s": statistics.geometric_mean(means.values()) if means else None,
        "time_to_detect_interval": spread,
    }
    incidents, hours = (sum(result[key] or 0 for result in results) for key in ("false_alerts", "attack_free_hours"))
    distinct = 1 if scenario.replays else len({run["settings"].seed for run in runs})  # stretches of benign traffic
    entry |= false_alert_figures(incidents, hours, scenario.detectors.false_alerts, len(runs) / distinct)
    costs = [cost for result in results if (cost := result.get("gossip"))]
    for key in ("bytes_per_agent_s", "wait_ms", "coverage"):
        values = [cost[key] for cost in costs if cost[key] is not None]
        entry.setdefault("gossip", {})[key] = statistics.fmean(values) if values else None
    if joins := [new for result in results if (new := result.get("newcomers")) and None not in new.values()]:
        areas = {key: statistics.fmean(new[key] for new in joins) for key in ("roc_auc", "peers_roc_auc")}
        entry["newcomers"] = {"joins": sum(new["joins"] for new in joins), **areas}
    if suspects := Counter(host for result in results for host in result.get("suspects", ())):
        entry["suspected_in_runs"] = dict(suspects.most_common())
    return entry


def _pairs(run: Run, name: str, baseline: str) -> dict[int, tuple[float, float]]:
    """By an attack's place in the run: the times of the detector and of the baseline, where both have one."""
    own, other = (
        [attack["time_to_detect_s"] for attack in run["detectors"][d]["per_attack"]] for d in (name, baseline)
    )
    return {place: pair for place, pair in enumerate(zip(own, other, strict=True)) if None not in pair}


def _sooner(runs: Sequence[Run], name: str, baseline: str) -> dict[str, Any]:
    """The geometric mean over runs of the ratio of mean times, on the attacks that both were timed on."""
    paired = [(run, pairs) for run in runs if (pairs := _pairs(run, name, baseline))]
    if not paired:
        return {"sooner": None, "sooner_interval": None}
    own, other = np.array([np.mean([*pairs.values()], axis=0) for _, pairs in paired]).T
    attacks = len({(_seeds(run)[0], place) for run, pairs in paired for place in pairs})
    # Times come in whole windows, so runs can agree exactly. A difference is known no better than that rounding.
    rounding = runs[0]["settings"].detectors.window ** 2 / 12 / attacks / (own.mean() * other.mean())
    gains = np.log(other / own)
    ends = interval(gains, np.array([_seeds(run) for run, _ in paired]), rounding)
    return {"sooner": math.exp(gains.mean()), "sooner_interval": ends and [math.exp(min(end, 700)) for end in ends]}


def _chance(runs: Sequence[Run], name: str, baseline: str) -> float:
    """How often two equal detectors would differ this much: a permutation test that swaps them attack by attack.

    An attack counts once, however many models met it, and times within half a window of each other are a tie.
    """
    differences, window = defaultdict(list), runs[0]["settings"].detectors.window
    for run in runs:
        for place, (own, other) in _pairs(run, name, baseline).items():
            differences[_seeds(run)[0], place].append(round((other - own) / window))
    untied = [mean for own in differences.values() if (mean := statistics.fmean(own))]
    if len(untied) < 2:
        return 1.0
    return permutation_test(
        [untied], np.mean, permutation_type="samples", n_resamples=2000, batch=100, random_state=0
    ).pvalue


def _verdict(entry: dict[str, Any], baseline: dict[str, Any], chance: float) -> str:
    """Speed that was bought with false alerts beyond the budget proves nothing."""
    if not entry["sooner_interval"] or chance > 0.05 or abs(math.log(entry["sooner"])) <= _LEAST_GAIN:
        return "inconclusive"
    low, high = entry["sooner_interval"]
    if low > 1 and not entry["over_budget"]:
        return "better"
    return "worse" if high < 1 and not baseline["over_budget"] else "inconclusive"
