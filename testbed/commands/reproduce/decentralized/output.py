"""The study's metrics as files, as sentences, and on the terminal."""

from collections.abc import Sequence
from pathlib import Path

from testbed.commands.reproduce.artefacts import Panel, Row, shown, terminal, write_figure, write_results
from testbed.commands.reproduce.decentralized.arms import ARMS, EPISODES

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
    tables, note = metrics["tables"], metrics["data_note"]
    captioned = {name: (TABLES[name], rows) for name, rows in tables.items()}
    write_results(out, metrics, captioned | {"files": ("The files", metrics["files"])})
    places = {row["host"]: place for place, row in enumerate(tables["attacks"], 1)}
    hosts = f"Attacked host, from {tables['attacks'][0]['host']} to {tables['attacks'][-1]['host']}"
    counts = {"Here": (list(places.values()), [row["attack_windows"] for row in tables["attacks"]])}
    write_figure(out, "attacks", note, [Panel(hosts, "Attack windows", counts)])
    by_episode = _panels("Episode", [row | {"x": row["episode"]} for row in tables["system"]])
    write_figure(out, "system", f"{TABLES['system']}.\n{note}", by_episode)
    by_host = _panels(
        hosts, [row | {"x": places[row["host"]]} for row in tables["hosts"] if row["episode"] == EPISODES]
    )
    write_figure(out, "hosts", f"Recorded victims by host: the last 20%, after episode {EPISODES}.\n{note}", by_host)


def _panels(x_label: str, rows: Sequence[Row]) -> list[Panel]:
    panels = []
    for key, y_label in _DRAWN.items():
        lines = {
            arm + suffix: ([row["x"] for row in points], [row[column] for row in points])
            for suffix, column in {"": key, ", published": f"published_{key}"}.items()
            for arm in ARMS
            if (points := [row for row in rows if row["arm"] == arm and row.get(column) is not None])
        }
        panels += [Panel(x_label, y_label, lines)] if lines else []
    return panels


def show(metrics: Row) -> None:
    console = terminal()

    def table(name: str, columns: dict[str, str]) -> None:
        console.print(shown(TABLES[name], metrics["tables"][name], columns))

    console.print(metrics["data_note"], style="bold")
    for file in metrics["files"]:
        console.print(f"{file['file']}: {file['flows']:,} flows, {'as published' if file['published'] else 'a sample'}")
    table("data", {"count": "", "here": "Here", "published": "Published"})
    columns = {"arm": "", "precision": "Prec.", "recall": "Recall", "fpr": "FPR", "roc_auc": "ROC-\nAUC", "f1": "F1"}
    columns["f1_all_hosts"] = "F1, all\nhosts"
    table("recorded", columns | {"published_f1": "Published\nF1"})
    table("busy", columns)
    console.print(f"Means over {metrics['seeds']} seeds; rules and boosting have no randomness.")
    console.print(metrics["measures_note"], "", *metrics["summary"], sep="\n")
