"""The study's metrics as files, as sentences, and on the terminal."""

from collections.abc import Sequence
from pathlib import Path

from testbed.commands.reproduce.decentralized.arms import ARMS, EPISODES
from testbed.results.csv_and_latex import Row
from testbed.results.report.charts import Panel
from testbed.results.report.reproduction import save_reproduction
from testbed.results.terminal import print_rows
from testbed.system.progress import console

TABLES = {
    "recorded": "Recorded victims: the last 20%, attacked hosts",
    "busy": "Busy victims: the last 20%, attacked hosts",
    "recorded_paired": "Recorded victims: F1 over all hosts, with 95% for the difference",
    "busy_paired": "Busy victims: F1 over all hosts, with 95% for the difference",
    "data": "The data",
    "attacks": "Attack windows of each host",
    "system": "Recorded victims by episode: the last 20%, attacked hosts",
    "hosts": "Recorded victims by host and episode: the last 20%",
}
MEASURES_NOTE = (
    'The thesis\'s "union of alerts" is counts pooled over the attacked hosts, and its "ROC-AUC" is balanced '
    "accuracy. Here ROC-AUC comes from scores, and the union has columns of its own."
)
_DRAWN = {
    "precision": "Precision",
    "recall": "Recall",
    "accuracy": "Accuracy",
    "f1": "F1",
    "balanced_accuracy": "Balanced accuracy",
    "fpr": "FPR",
}


def verdict(test: str, row: Row) -> str:
    finding = "better" if row["low"] > 0 else "worse" if row["high"] < 0 else "no difference shown"
    return (
        f"{test.capitalize()} victims, {row['stretch']}: the default detector's F1 is {row['f1_default']:.3f}, against "
        f"{row['f1_baseline']:.3f} for {row['baseline'].lower()}: {finding} ({row['low']:+.3f} to {row['high']:+.3f})."
    )


def write(metrics: Row, out: Path) -> None:
    tables, attacks = metrics["tables"], metrics["tables"]["attacks"]
    places = {row["host"]: place for place, row in enumerate(attacks, 1)}
    hosts = f"Attacked host, from {attacks[0]['host']} to {attacks[-1]['host']}"
    counts = {"Here": [(places[row["host"]], row["attack_windows"]) for row in attacks]}
    by_episode = _panels("Episode", [(row["episode"], row) for row in tables["system"]])
    by_host = _panels(hosts, [(places[row["host"]], row) for row in tables["hosts"] if row["episode"] == EPISODES])
    figures = {
        "attacks": (TABLES["attacks"], [Panel(hosts, "Attack windows", counts)]),
        "system": (TABLES["system"], by_episode),
        "hosts": (f"Recorded victims by host: the last 20%, after episode {EPISODES}", by_host),
    }
    captioned = {name: (TABLES[name], rows) for name, rows in tables.items()}
    save_reproduction(out, metrics, captioned | {"files": ("The files", metrics["files"])}, figures)


def _panels(x_label: str, rows: Sequence[tuple[int, Row]]) -> list[Panel]:
    """Each row comes with its place along the x axis."""
    panels = []
    for key, y_label in _DRAWN.items():
        lines = {
            arm + suffix: points
            for suffix, column in {"": key, ", published": f"published_{key}"}.items()
            for arm in ARMS
            if (points := [(x, row[column]) for x, row in rows if row["arm"] == arm and row.get(column) is not None])
        }
        if lines:
            panels.append(Panel(x_label, y_label, lines))
    return panels


def show(metrics: Row) -> None:
    tables = metrics["tables"]
    console.print(metrics["data_note"], style="bold")
    for file in metrics["files"]:
        console.print(f"{file['file']}: {file['flows']:,} flows, {'as published' if file['published'] else 'a sample'}")
    print_rows(TABLES["data"], tables["data"], {"count": "", "here": "Here", "published": "Published"})
    columns = {"arm": "", "precision": "Prec.", "recall": "Recall", "fpr": "FPR", "roc_auc": "ROC-AUC", "f1": "F1"}
    columns["f1_all_hosts"] = "F1, all hosts"
    print_rows(TABLES["recorded"], tables["recorded"], columns | {"published_f1": "Published F1"})
    print_rows(TABLES["busy"], tables["busy"], columns)
    console.print(f"Means over {metrics['seeds']} seeds; rules and boosting have no randomness.")
    console.print(metrics["measures_note"], "", *metrics["summary"], sep="\n")
