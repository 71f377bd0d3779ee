"""What the results say of a federation, in words."""

from collections import Counter

from detector.federated.settings import ROBUST
from testbed.training.federation.parties import Report


def run_notes(name: str, report: Report) -> list[str]:
    return [*_lines(name, report), *caveats(name, report)]


def _lines(name: str, report: Report) -> list[str]:
    network, part, records = report["network"], report["partition"], report["records"]
    source = f"rows of {part['train']}" if part else "windows of their own"
    opening = f"{name}: {len(records)} clients learnt from {sum(records.values()):,} {source}"
    opening += f" in {len(report['rounds'])} rounds"
    if network:
        lines = [
            f"{opening}, with the aggregator on {network['server']}: {network['seconds']:.1f} s and "
            f"{network['link_bytes'] / 1e6:.2f} MB on its link. The median round took {network['round_s']['p50']:.2f} "
            f"s; the median update, {network['transfer_s']['p50']:.3f} s of transfer and "
            f"{network['training_s']['p50']:.2f} s of training on {network['cores']} cores that all hosts share."
        ]
    else:
        lines = [f"{opening}, in one process: no network time or bytes were measured."]
    if unused := Counter(pair for entry in report["rounds"] for pair in entry["unused"].items()):
        counts = [f"{count} of {host} ({why})" for (host, why), count in unused.most_common(8)]
        if len(unused) > 8:
            counts.append("...")
        lines.append(f"{name}: {unused.total()} updates were left out: {', '.join(counts)}.")
    if part:
        result = "it was not scored, for want of the test partition as a second --data"
        if part["test"]:
            result = (
                f"on {part['test']}, ROC-AUC {part['roc_auc']:.3f} (source TTL alone: {part['source_ttl_roc_auc']:.3f})"
                f", TPR {part['tpr']:.3f} at FPR {part['fpr']:.3f}"
            )
        lines.append(f"{name}: {result}.")
        if part["sample"]:
            lines[-1] += " These are not the whole published files."
        if part["swapped"]:
            lines[-1] += " The two were given the other way round."
    return lines


def caveats(name: str, report: Report) -> list[str]:
    lines = []
    rule, robust = report["aggregator"], report["aggregator"] in ROBUST
    if suspects := report["rounds"][-1]["suspects"]:
        harm = "" if robust else f" Nothing bounds their influence on {rule}."
        lines.append(f"{name}: suspected of poisoning, but not left out: {', '.join(suspects)}.{harm}")
    if report.get("outvoted"):
        harm = "may drop what the others learnt; use fedavg" if robust else "is used, which does not resist poisoning"
        lines.append(f"{name}: at least half of the clients saw no attack, so no suspect is named, and {rule} {harm}.")
    return [*lines, _privacy_line(name, report)]


def _privacy_line(name: str, report: Report) -> str:
    if not (promise := report["privacy"]):
        return f"{name}: no privacy was asked for, so its weights may reveal the records."
    record = "a row of the partition" if report["partition"] else "one window of one host"
    outside = "the test scores" if report["partition"] else "the threshold (set on pooled validation windows), scores"
    line = (
        f"{name}: {promise['mechanism']} protects {promise['unit']} (a record is {record}): total epsilon "
        f"{promise['epsilon']:.3g}, delta {promise['delta']:g}, spent anew by each run. That covers the weights; "
        f"record counts, timing, {outside} and this testbed's own files are outside it."
    )
    if promise["delta"] * max(report["records"].values()) >= 1:
        line += " That delta would allow a whole record to be published; set it below one over a client's records."
    return line
