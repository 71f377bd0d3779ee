"""The study's metrics as files, and on the terminal."""

from pathlib import Path

from testbed.commands.reproduce.artefacts import Panel, Row, shown, terminal, write_figure, write_results
from testbed.commands.reproduce.federated.arms import (
    CURVES,
    DP_SGD_EPSILON,
    DP_SGD_SWEEP,
    FPR_AT,
    LAPLACE_EPSILON,
    LAPLACE_SWEEP,
    PUBLISHED_TPR,
    RULES,
    mean,
    private_name,
)

TABLES = {
    "main": "Centralized and federated training",
    "privacy": "Private training",
    "no_ttl": "Without the TTL columns",
    "skew": "Clients with different label mixes (Dirichlet)",
    "poison": "One dishonest client",
}


def write(metrics: Row, out: Path) -> None:
    tables = {name: (TABLES[name], rows) for name, rows in metrics["tables"].items()}
    tables["differences"] = ("Mean absolute and squared differences from centralized", metrics["differences"])
    tables["data"] = ("The files", metrics["files"])
    write_results(out, metrics, tables)
    _write_figures(metrics, out)


def _write_figures(metrics: Row, out: Path) -> None:
    note = metrics["data_note"]
    differences = {row["arm"]: row for row in metrics["differences"]}
    for rule, title in RULES.items():
        names = [title, private_name(rule, "dp_sgd", DP_SGD_EPSILON), private_name(rule, "laplace", LAPLACE_EPSILON)]
        curves = {name: mean([run["curves"] for run in metrics["runs"][name]]) for name in ["Centralized", *names]}
        rounds = range(1, len(curves[title]["tpr"]) + 1)
        panels = [
            Panel("Round (centralized: epoch)", label, {name: (rounds, c[key]) for name, c in curves.items()})
            for key, label in CURVES.items()
        ]
        write_figure(out, f"curves_{rule}", f"{title}; numbers are total epsilon.\n{note}", panels)
    sweeps = {
        label: [row for row in metrics["tables"]["privacy"] if row["arm"] in names]
        for label, names in {
            "DP-SGD: one record": [private_name("fedavg", "dp_sgd", e) for e in DP_SGD_SWEEP],
            "Laplace: one client": [private_name("fedavg", "laplace", e) for e in LAPLACE_SWEEP],
        }.items()
    }
    plain = next(row for row in metrics["tables"]["main"] if row["arm"] == "FedAvg")
    panels = []
    for key, label in {"tpr": "TPR", "fpr": "FPR", "roc_auc": "ROC-AUC", "f1": "F1"}.items():
        lines = {name: ([r["epsilon"] for r in rows], [r[key] for r in rows]) for name, rows in sweeps.items()}
        panels.append(Panel("Total epsilon", label, lines, {"No noise": plain[key]}, log_x=True))
    write_figure(out, "epsilon", f"FedAvg by total epsilon.\n{note}", panels)
    panels = []
    for kind, words in {"mad": "Mean absolute", "msd": "Mean squared"}.items():
        for key in ("tpr", "fpr"):
            lines = {
                name: ([r["epsilon"] for r in rows], [differences[r["arm"]][f"{kind}_{key}"] for r in rows])
                for name, rows in sweeps.items()
            }
            level = {"No noise": differences["FedAvg"][f"{kind}_{key}"]}
            panels.append(Panel("Total epsilon", f"{words} {CURVES[key]} difference", lines, level, log_x=True))
    write_figure(out, "differences", f"FedAvg against the centralized curve.\n{note}", panels)


def show(metrics: Row) -> None:
    console = terminal()
    console.print(metrics["data_note"], style="bold")
    if metrics["swapped"]:
        console.print("The files were swapped: by their contents, the first is the test partition.", style="bold")
    for file in metrics["files"]:
        kind = "as published" if file["published"] else "a sample"
        imputed = f", {file['imputed_cells']:,} blank cells imputed" if file["imputed_cells"] else ""
        console.print(f"{file['role']}: {file['file']}, {file['rows']:,} rows, {kind}{imputed}")
    console.print(f"{metrics['test_rows_seen_in_training']:,} test rows repeat a training row's inputs.\n")
    columns = {"arm": "", "runs": "Runs", "roc_auc": "AUC", "tpr": "TPR", "fpr": "FPR"}
    columns |= {key: f"FPR at\n{tpr:.2%}" for key, tpr in FPR_AT.items()}
    for name, rows in metrics["tables"].items():
        console.print(shown(TABLES[name], rows, columns))
    gaps = {f"{k}_{m}": f"{k.upper()}\n{CURVES[m]}" for k in ("mad", "msd") for m in ("tpr", "fpr")}
    columns = {"arm": "", **gaps, "published_msd": "Published\nMSD"}
    console.print(shown("Differences from the centralized curve", metrics["differences"], columns, digits=4))
    published = ", ".join(f"{tpr:.2%} {name}" for name, tpr in PUBLISHED_TPR.items())
    console.print(f"AUC is ROC-AUC. Published TPRs, given without FPR or epsilon: {published}.")
    console.print("The number after a mechanism is its total epsilon over all rounds.")
    for mechanism, unit, delta in dict.fromkeys(
        (row["mechanism"], row["unit"], row["delta"]) for row in metrics["tables"]["privacy"]
    ):
        console.print(f"{mechanism} protects {unit}, with delta {delta:g}.")
    console.print("DP-SGD trains no hidden layers, except where marked DNN.")
    console.print("An epsilon of 100 or more promises nothing.", metrics["privacy_note"])
