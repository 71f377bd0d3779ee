"""`audit`: controls that a true result survives, and a leak does not. All of it runs in simulation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from notation import SettingError
from testbed.commands.audit import controls, inversion, leaks
from testbed.commands.audit.subject import Audit, Finding
from testbed.config.document import Document
from testbed.plan.site import open_site
from testbed.system.output_folder import claim, publishing, write_json
from testbed.system.progress import View
from testbed.training.prepare import prepare
from testbed.training.sizing import training_attacks

CHECKS = {
    "no attack": controls.no_attack,
    "flash crowd": controls.flash_crowd,
    "twin": controls.twin,
    "shuffled peers": controls.shuffled_peers,
    "giveaways": leaks.giveaways,
    "injected flows": leaks.injected_flows,
    "addresses": leaks.addresses,
    "truncation": leaks.truncation,
    "seeds": leaks.seeds,
}


def run_audit(written: Document, out: Path | None, view: View) -> tuple[Path, dict[str, Any]]:
    site = open_site(written).foreseen
    with claim(out, f"{site.scenario.name}-audit") as folder, written.locating():
        models, notes = prepare(site, view.progress)
        notes += [f"{model.name} is a program of its own, and was not audited." for model in models if model.rules]
        if not (models := [model for model in models if not model.rules]):
            raise SettingError("detectors.run", "Suricata cannot be audited; add another detector")
        audit = Audit(site if site.attacks else replace(site, attacks=training_attacks(site)), models)
        if not audit.attacked.truth.attacks:
            advice = "monitor the hosts under attack or, if a recording's scored part has none, add one under `attacks`"
            raise SettingError("detectors.hosts", f"no attack reaches a monitored host; {advice}")
        found: dict[str, list[Finding]] = {}
        for name, check in CHECKS.items():
            view.progress("Auditing", len(found) / (len(CHECKS) + 1))
            found[name] = check(audit)
        reveals = inversion.measure(audit)
        found["what gossip reveals"] = inversion.findings(reveals)
        checks = {name: _outcome(findings) for name, findings in found.items()}
        metrics = {
            "scenario": site.scenario.name,
            "engine": "simulate",
            "checks": checks,
            "reveals": reveals,
            "notes": notes,
            "valid": all(check["passed"] for check in checks.values()),
        }
        with publishing(folder) as partial:
            write_json(partial / "metrics.json", metrics)
    return folder, metrics


def _outcome(findings: list[Finding]) -> dict[str, Any]:
    return {
        "passed": all(passed for passed, _ in findings),
        "findings": [text if passed else f"{text} (FAILS)" for passed, text in findings],
    }
