"""What a run or a sweep found, in words, and how little or much that rests on."""

from collections import Counter
from collections.abc import Sequence

from notation import spoken
from testbed.config.detectors import Detectors
from testbed.results.csv_and_latex import Row
from testbed.results.response import response_lines
from testbed.results.service import service_lines
from testbed.results.terminal import count, describe, fault_summary, name_fault

_ENGINES = {
    "emulate": "Emulated: real packets crossed real network namespaces.",
    "simulate": "Simulated: links and clocks are modelled, and no real packet was sent.",
}
_FEW_ATTACKS, _FEW_ALERTS = 10, 3
_MOST_GROUPS, _MOST_ATTACKS, _MOST_FAULTS = 6, 3, 3  # that get a sentence each
_MOST_NAMES = 10


def run_verdict(metrics: Row, settings: Detectors, attacks: Sequence[str] = ()) -> list[str]:
    """It speaks of the first detector listed: to pick the best one afterwards would flatter it.

    `attacks` is what `attack_lines` gives.
    """
    results = metrics["detectors"]
    name, first = next(iter(results.items()))
    lines = [f"{name} {_result(first)}.", *attacks]
    if first["attacks"] is None:
        lines.append("The data has no labels, so nothing here says whether an alert was right.")
    else:
        lines += _baselines(name, results, settings) + _evidence(name, first, settings.false_alerts * 3600)
    lines += _fault_lines(metrics["faults"])
    if metrics.get("service"):
        lines += service_lines(metrics) + response_lines(metrics)
    if metrics["valid"]:
        return [*lines, f"{_ENGINES[metrics['engine']]} The run is valid."]
    reasons = [f"Why: {reason}." for reason in metrics["invalid_reasons"]]
    return ["This run is invalid. Do not cite its numbers.", *reasons, *lines, _ENGINES[metrics["engine"]]]


def attack_lines(described: dict[str, Row], everyone: Row) -> list[str]:
    """`described` is what `describe_attacks` gives, and `everyone` has the `attackers` and `targets` of them all."""
    if len(described) <= _MOST_ATTACKS:
        return [f"The attack {name} was {sentence(own)}." for name, own in described.items()]
    names = ", ".join([*described][:_MOST_NAMES])
    if len(described) > _MOST_NAMES:
        names += f" and {len(described) - _MOST_NAMES:,} more"
    return [f"The attacks were {sentence(everyone | {'what': names})}."]


def sentence(attack: Row) -> str:
    return "{what}, from {attackers} against {targets}".format(**attack)


def _fault_lines(faults: Sequence[Row]) -> list[str]:
    def harm(fault: Row) -> tuple[int, int]:
        effects = fault["detectors"].values()
        return max(e["attacks"] - e["caught"] for e in effects), max(e["false_alerts"] or 0 for e in effects)

    lines = [f"During the fault {name_fault(f)} from {f['at_s']:g} s, {fault_summary(f)}." for f in faults]
    if len(faults) <= _MOST_FAULTS:
        return lines
    worst = max(faults, key=harm)
    if not any(harm(worst)):
        return [f"There were {len(faults):,} faults. During none did a detector miss an attack or alert falsely."]
    return [f"There were {len(faults):,} faults, and this one saw the most mistakes. {lines[faults.index(worst)]}"]


def _result(result: Row) -> str:
    if result["attacks"] is None:
        return f"raised an alert in {count(result['alerting_windows'], 'host-window')}"
    if (rate := result["false_alerts_per_hour"]) is None:
        cost = "false alerts not counted" if result.get("f1") is None else f"an F1 of {result['f1']:.2f}"
    elif rate:
        cost = f"{rate:{'.2g' if rate < 10 else ',.0f'}} false alerts an hour ({result['false_alerts']:,} in all)"
    else:
        cost = "no false alert"
    if not result["attacks"]:
        return f"met no labelled attack, with {cost}"
    caught = f"caught {result['caught']:,} of {count(result['attacks'], 'attack')}"
    time = f"{result['time_to_detect_s']:.1f} s"
    if result["caught"] < result["attacks"] and "already_alerting" in result:  # earlier formats had another rule
        time += " (a miss counts as the attack's length, and at least 30 s)"
    return f"{caught}, with a mean time to detect of {time} and {cost}"


def _baselines(name: str, results: Row, settings: Detectors) -> list[str]:
    simple = [choice.label for choice in settings.run if choice.entry and choice.entry.simple]
    if not simple:
        lines = ["No simple baseline ran beside it; add cusum to detectors.run to see what learning is worth."]
    elif others := [other for other in simple if other != name]:
        best = min(others, key=lambda other: results[other]["time_to_detect_s"] or 0)
        which = "other simple baseline" if name in simple else "simple baseline"
        if len(others) > 1:
            which = f"quickest {which}"
        lines = [f"The {which}, {best}, {_result(results[best])}."]
        simple = [best]
    else:
        lines = []
    if settings.baseline and settings.baseline not in (name, *simple):
        lines.append(f"The scenario's baseline, {settings.baseline}, {_result(results[settings.baseline])}.")
    return lines


def _evidence(name: str, result: Row, budget: float) -> list[str]:
    hours = result["attack_free_hours"]
    quiet = f"{spoken(hours * 3600)} free of attacks" if hours else "no time free of attacks"
    line = f"This rests on one run, with {count(result['attacks'], 'attack')} and {quiet}."
    if 0 < result["attacks"] < _FEW_ATTACKS:
        line += " That is too few attacks to rank detectors."
    if result.get("over_budget"):
        line += f" The false alerts of {name} are over the budget of {budget:.3g} an hour."
    elif hours * budget < _FEW_ALERTS:
        line += f" It is too little time to check the budget of false alerts ({budget:.3g} an hour)."
    if result["attacks"] >= _FEW_ATTACKS:
        line += " One run gives no interval for the time to detect."
    return [line]


def side_by_side_verdict(groups: Sequence[Row]) -> list[str]:
    """Each group is a run, or one setting of a sweep."""
    lines = [f"{count(len(groups), 'result')} side by side. Nothing here tests whether they differ; a sweep does that."]
    if invalid := [group["label"] for group in groups if not group["valid"]]:
        lines.insert(0, f"Invalid, and not to be cited: {', '.join(invalid)}.")
    if len({"already_alerting" in result for group in groups for result in group["detectors"].values()}) > 1:
        lines.append("Some come from an earlier release, which timed a missed attack differently.")
    for group in groups[:_MOST_GROUPS]:
        name, result = next(iter(group["detectors"].items()))
        lines.append(f"{group['label']} ({group['engine']}d): {name} {_result(result)}.")
    return lines


def sweep_verdict(metrics: Row) -> list[str]:
    groups, statuses = [g for g in metrics["groups"] if g["detectors"]], Counter(c["status"] for c in metrics["cells"])
    compared = [(group, *next(iter(group["detectors"].items()))) for group in groups]
    verdicts = Counter((name, g["baseline"], d["verdict"]) for g, name, d in compared if name != g["baseline"])
    outcomes = {"better": "was quicker than", "worse": "was slower than", "inconclusive": "cannot be told apart from"}
    found = [
        f"{name} {outcomes[verdict]} {baseline}" + (f" in {n} of {len(groups)} settings" if len(groups) > 1 else "")
        for (name, baseline, verdict), n in verdicts.most_common()
    ]
    lines = ["; ".join(found) + "."] if found else []
    if groups and not found:
        lines.append(f"{compared[0][1]} ran in {count(len(groups), 'setting')}, and is itself the baseline.")
    for group, name, result in compared if len(groups) <= _MOST_GROUPS else []:
        pair = "; ".join(f"{n} {_result(group['detectors'][n])}" for n in dict.fromkeys((name, group["baseline"])))
        if ends := result["sooner_interval"]:
            pair += f". {name} was {result['sooner']:.2f} times as quick (95%: {ends[0]:.2f} to {ends[1]:.2f})"
        quiet = f"{count(group['runs'], 'run')}, {spoken(result['attack_free_hours'] * 3600)} free of attacks"
        lines.append(f"{describe(group['values']) or 'Over all seeds'} ({quiet}): {pair}.")
    runs = f"This rests on {count(statuses['valid'], 'valid run')}."
    if "detectors.training.seed" in metrics["cells"][0]["values"]:
        runs += " Runs that differ only in the training seed score the same traffic, which the totals count each time."
    if any(group["runs"] == 1 for group in groups):
        runs += " A setting with one run has no interval for its time to detect; sweep over seed too."
    lines.append(f"{_ENGINES[metrics['engine']]} {runs}")
    if not metrics["valid"]:
        lost = " and ".join(f"{n} {status}" for status, n in statuses.items() if status != "valid")
        lines.insert(0, f"This sweep is incomplete: of {count(len(metrics['cells']), 'cell')}, it leaves out {lost}.")
    return lines
