"""The study's metrics as files, and on the terminal."""

from pathlib import Path

from detector.federated.settings import Rule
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
from testbed.results.csv_and_latex import Row
from testbed.results.report.charts import Panel
from testbed.results.report.reproduction import save_reproduction
from testbed.results.terminal import print_rows
from testbed.system.progress import console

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
    figures = {f"curves_{rule}": _curves(metrics, rule) for rule in RULES}
    arms = {row["arm"]: row for row in metrics["tables"]["main"] + metrics["tables"]["privacy"]}
    measures = {"tpr": "TPR", "fpr": "FPR", "roc_auc": "ROC-AUC", "f1": "F1"}
    figures["epsilon"] = "FedAvg by total epsilon", _by_epsilon(arms, measures)
    gaps = {row["arm"]: arms[row["arm"]] | row for row in metrics["differences"]}
    kinds = {"mad": "Mean absolute", "msd": "Mean squared"}
    measures = {f"{k}_{m}": f"{kinds[k]} {CURVES[m]} difference" for k in kinds for m in ("tpr", "fpr")}
    figures["differences"] = "FedAvg against the centralized curve", _by_epsilon(gaps, measures)
    save_reproduction(out, metrics, tables, figures)


def _curves(metrics: Row, rule: Rule) -> tuple[str, list[Panel]]:
    private = private_name(rule, "dp_sgd", DP_SGD_EPSILON), private_name(rule, "laplace", LAPLACE_EPSILON)
    curves = {arm: mean([r["curves"] for r in metrics["runs"][arm]]) for arm in ("Centralized", RULES[rule], *private)}
    return f"{RULES[rule]}; numbers are total epsilon", [
        Panel("Round (centralized: epoch)", label, {arm: [*enumerate(own[key], 1)] for arm, own in curves.items()})
        for key, label in CURVES.items()
    ]


def _by_epsilon(arms: dict[str, Row], measures: dict[str, str]) -> list[Panel]:
    """FedAvg under each mechanism. `arms` has each one's row, and `measures` each panel's key and label."""
    sweeps = {"DP-SGD: one record": ("dp_sgd", DP_SGD_SWEEP), "Laplace: one client": ("laplace", LAPLACE_SWEEP)}
    panels = []
    for key, label in measures.items():
        lines = {}
        for name, (mechanism, epsilons) in sweeps.items():
            rows = [arms[arm] for epsilon in epsilons if (arm := private_name("fedavg", mechanism, epsilon)) in arms]
            lines[name] = [(row["epsilon"], row[key]) for row in rows]
        panels.append(Panel("Total epsilon", label, lines, {"No noise": arms["FedAvg"][key]}, log_x=True))
    return panels


def show(metrics: Row) -> None:
    console.print(metrics["data_note"], style="bold")
    if metrics["swapped"]:
        console.print("The files were swapped: by their contents, the first is the test partition.", style="bold")
    for file in metrics["files"]:
        kind = "as published" if file["published"] else "a sample"
        imputed = f", {file['imputed_cells']:,} blank cells imputed" if file["imputed_cells"] else ""
        console.print(f"{file['role']}: {file['file']}, {file['rows']:,} rows, {kind}{imputed}")
    console.print(f"{metrics['test_rows_seen_in_training']:,} test rows repeat a training row's inputs.\n")
    columns = {"arm": "", "runs": "Runs", "roc_auc": "AUC", "tpr": "TPR", "fpr": "FPR"}
    columns |= {key: f"FPR at {tpr:.2%}" for key, tpr in FPR_AT.items()}
    for name, rows in metrics["tables"].items():
        print_rows(TABLES[name], rows, columns)
    gaps = {f"{k}_{m}": f"{k.upper()} {CURVES[m]}" for k in ("mad", "msd") for m in ("tpr", "fpr")}
    columns = {"arm": "", **gaps, "published_msd": "Published MSD"}
    print_rows("Differences from the centralized curve", metrics["differences"], columns, digits=4)
    published = ", ".join(f"{tpr:.2%} {name}" for name, tpr in PUBLISHED_TPR.items())
    console.print(f"AUC is ROC-AUC. Published TPRs, given without FPR or epsilon: {published}.")
    console.print("The number after a mechanism is its total epsilon over all rounds.")
    for mechanism, unit, delta in dict.fromkeys(
        (row["mechanism"], row["unit"], row["delta"]) for row in metrics["tables"]["privacy"]
    ):
        console.print(f"{mechanism} protects {unit}, with delta {delta:g}.")
    console.print("DP-SGD trains no hidden layers, except where marked DNN.")
    console.print("An epsilon of 100 or more promises nothing.", metrics["privacy_note"])
