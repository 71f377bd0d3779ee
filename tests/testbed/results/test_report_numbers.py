"""Every number that a report shows, against metrics.json or, for scores and settings, the run's other files.

Tables are read from the browser, and so are the words of each row's moment. Text with a number fails unless a rule
here says which values it must show, in order.
"""

import json
import re
from collections import Counter

import polars as pl
import pytest
import yaml

from testbed import load
from testbed.commands import sweep
from testbed.commands.report import make_reports
from testbed.results.csv_and_latex import flatten
from testbed.results.run_folder import RunFolder, read_settings
from testbed.system.progress import View

READ_PAGE = """async () => {
  const text = (each) => each.textContent;
  const tables = [];
  for (const details of document.querySelectorAll("details.table")) {
    if (!details.open) await new Promise((done) => Object.assign(details, { open: true, ontoggle: done }));
    const [box, body] = ["div", "tbody"].map((tag) => details.querySelector(tag));
    for (let had = 0; had < body.rows.length; box.onscroll()) [had, box.scrollTop] = [body.rows.length, 1e9];
    const rows = [...body.rows].map((row) => {
      if (row.onclick) row.click();
      return [[...row.cells].map(text), row.onclick ? [...document.querySelectorAll("#moment p")].map(text) : []];
    });
    tables.push([details.querySelector("a").href.match(/(\\w+)\\.csv$/)[1], rows]);
  }
  const prose = "header span, p:not(#moment p), figcaption, summary, .label";
  return [[...document.querySelectorAll(prose)].map(text), tables];
}"""
NAME = r"\d+(?:\.\d+){3}|\b[A-Za-z_][\w.]*\d\w*|95th|95%(?= interval|:)"
NUMBER = r"(\d+):(\d\d):(\d\d\.\d)|((?<![\d)])-)?(\d+(?:,\d{3})*)(?:\.(\d+))?(e[-+]\d+)?(%| min\b| h\b)?"
UNITS = {"": 1, "%": 0.01, " min": 60, " h": 3600}
LIARS = """
duration: 2m
warm_up: 10s
attacks:
  again: {kind: syn_flood, from: bot, to: store, rate: 60/s, at: 51s, for: 4s, every: 50s, unforeseen: true}
  scan: {kind: port_scan, from: bot1, to: web1, rate: 2/s, at: 14s, for: 3s, unforeseen: true}
detectors: {run: [cusum, cusum_pooled]}
faults:
  - {at: 88s, poison: [web5, web6], mode: loud}
  - {at: 49s, for: 9s, link: web2, loss: 20%}
"""


def numbers(text):
    """Each with how far the true value may be from it, by the digits that it shows."""
    for hours, minutes, seconds, sign, whole, part, power, unit in re.findall(NUMBER, re.sub(NAME, "", text)):
        if hours:
            yield pytest.approx(3600 * int(hours) + 60 * int(minutes) + float(seconds), abs=0.0501)
        else:
            scale = float(f"1{power}") * UNITS[unit]
            value = float(f"{sign}{whole.replace(',', '')}.{part}0")
            yield pytest.approx(value * scale, abs=0.501 * 10 ** -len(part) * scale)


def check(text, values):
    """A value that is text stands for the numbers in it."""
    expected = []
    for value in values:
        if isinstance(value, str):
            expected += [number.expected for number in numbers(value)]
        elif value is not None and not isinstance(value, bool):
            expected.append(value)
    assert expected == [*numbers(text)], text


def check_page(page, lines, tables):
    """`lines` maps a pattern to the values of a line that starts so, or to a function of the pattern's groups.
    `tables` maps a table's name to a function of a row's number and cells, which gives the values of the row and
    then of each line of its moment. Returns the tables' rows."""
    prose, shown = page.evaluate(READ_PAGE)
    for line in (line for line in prose if any(True for _ in numbers(line))):
        found = next(((match, rule) for pattern, rule in lines.items() if (match := re.match(pattern, line))), None)
        assert found, f"no rule for: {line}"
        check(line, found[1](*found[0].groups()) if callable(found[1]) else found[1])
    rows = {}
    for name, own in shown:
        for cells, moment in own:
            expected = tables[name](len(rows.setdefault(name, [])), *cells)
            for text, values in zip([" | ".join(cells), *moment], expected, strict=True):
                check(text, values)
            rows[name].append(cells)
    return rows


def pick(figures, *keys):
    return [figures[key] for key in keys]


def main_figures(result):
    counts = pick(result, "caught", "attacks") if result["attacks"] else []
    return [*counts, *pick(result, "time_to_detect_s", "false_alerts_per_hour")]


def in_words(result):
    least_miss = [30] if result["caught"] < result["attacks"] else []
    false = pick(result, "false_alerts_per_hour", "false_alerts") if result["false_alerts"] else []
    return [*pick(result, "caught", "attacks", "time_to_detect_s"), *least_miss, *false]


def totals(detectors, attack):
    return [v for d in detectors.values() for v in pick(d["per_name"][attack], "caught", "attacks", "time_to_detect_s")]


def effect(own):
    return [*(pick(own, "caught", "attacks") if own["attacks"] else []), own["false_alerts"]]


def evidence(fault):
    return pick(fault, "undecided_windows", "datagrams_lost", "coverage", "recovered_after_s")


class Expected:
    """What the page of a run must show."""

    def __init__(self, run):
        self.run, self.metrics, self.scenario = run, run.metrics, read_settings(run.folder)
        self.detectors, self.faults, self.window = (
            run.metrics["detectors"],
            run.metrics["faults"],
            run.manifest["window_s"],
        )
        self.first = next(iter(self.detectors.values()))
        alone = [name for name, result in self.detectors.items() if result["floats_shared"] == 0]
        decided = pl.when(pl.col("detector").is_in(alone)).then("alone_s").otherwise("decided_s")
        self.scores = run.table("scores").join(run.table("windows"), ["host", "window"])
        self.scores = self.scores.join(run.table("nodes").select("agent", host="name"), "host")
        self.scores = self.scores.select("detector", "host", "agent", "window", "score", "alert", decided_s=decided)
        self.reasons = {row[:3]: row[3] for row in run.table("alerts")["detector", "host", "window", "reason"].rows()}
        self.began = {name: self.find_alerts(name) for name in self.detectors}

    def lines(self):
        metrics, manifest, detectors, first = self.metrics, self.run.manifest, self.detectors, self.first
        gossip, quiet, budget = (
            metrics["gossip"],
            3600 * first["attack_free_hours"],
            3600 * self.scenario.detectors.false_alerts,
        )

        def fault(kind, at):
            return next(f for f in self.faults if f["kind"] == kind and f["at_s"] == float(at))

        def effects(fault):
            return [value for own in fault["detectors"].values() for value in effect(own)]

        def each(text, values):
            return [value for name in re.findall(r"(?:: |, )(\w+) [(\d]", text) for value in values(detectors[name])]

        return {
            r"[\d.]+ (?:s|min|h)$": [manifest["duration_s"] // self.window * self.window],
            r"\d+ monitored hosts?$": [gossip["agents"]],
            r"seed \d+$": [manifest["seeds"]["run"]],
            r"\d+ faults?$": [len(self.faults)],
            r"(?:The [a-z ]+ baseline, )?(\w+),? caught": lambda name: in_words(detectors[name]),
            r"The attack (\w+) was": self.what,
            r"This rests on.*?(budget|$)": lambda mention: [first["attacks"], quiet, budget if mention else None],
            r"During the fault (\w+) .*? from (\S+) s": lambda *key: [
                *pick(f := fault(*key), "how", "at_s"),
                *effects(f),
            ],
            r"Fault (\w+) .*? at (\S+) s": lambda *key: [
                *pick(f := fault(*key), "how", "at_s"),
                *evidence(f),
                *effects(f),
            ],
            r"fault: (\w+)": lambda kind: [next(f["how"] for f in self.faults if f["kind"] == kind)],
            r"False alerts were counted(.*)": lambda text: [quiet, *each(text, lambda d: d["false_alerts_interval"])],
            r"Significantly over(.*)": lambda text: each(text, lambda d: [d["false_alerts_per_hour"]]),
            r"Attacks counted apart(.*)": lambda text: each(text, lambda d: [d["already_alerting"]]),
            r"Thresholds come from (.*)\.": lambda how: [
                d["calibration"] for d in detectors.values() if d["calibration"] == how
            ][:1],
            r"(\w+), threshold": lambda name: [detectors[name]["threshold"]],
            r"Each alert\.": [30],
            r"Service: ": lambda: [
                *pick(metrics["service"], "served", "requests", "served_under_attack", "served_without_attack"),
                metrics["service"]["latency_ms"]["p50"],
            ],
            r"Attacks cost": lambda: [
                sum(attack["lost"] for attack in metrics["service"]["per_attack"]),
                *(sum(a["lost_before_alert"][name] for a in metrics["service"]["per_attack"]) for name in detectors),
            ],
            r"The response": lambda: [
                metrics["response"]["by"],
                *(own["share"] for own in metrics["response"]["actions"].values() if own["times"]),
            ],
            r"honest requests served, ": [0, 1],
            r"95th percentile of latency": lambda: [0, self.run.table("service")["latency_p95_ms"].max()],
            r"Lower left is better": [
                first["attacks"] + first["already_alerting"],
                quiet,
                3600 / quiet if quiet else None,
            ],
            r"Packets:": pick(metrics["packets"], "sent", "planned", "captured", "expected"),
            r"(Benign|Attack) packets lost": lambda sort: filter(
                None, metrics["packets"]["lost"][sort.lower()].values()
            ),
            r"[\d,]+ packets were not sent": [metrics["packets"].get("withheld")],
            r"Gossip:": [
                *pick(gossip, "agents", "peer_groups", "coverage"),
                gossip["hop_ms"]["p50"],
                gossip["complete_ms"]["p50"],
            ],
        } | {re.escape(note): [note] for note in metrics["notes"]}

    def tables(self):
        detectors, health = self.detectors, flatten({key: self.metrics[key] for key in ("packets", "gossip", "health")})
        return {
            "detectors": lambda _, name, *rest: [
                [*main_figures(detectors[name]), *pick(detectors[name], "precision", "recall", "f1", "roc_auc")]
            ],
            "attack_names": lambda _, name, *rest: [[*totals(detectors, name), *self.what(name)]],
            "hosts": lambda _, name, host, *rest: [detectors[name]["per_host"][host].values()],
            "attacks": self.attack,
            "harm": self.harm,
            "actions": self.action,
            "faults": self.fault,
            "alerts": self.alert,
            "shares": self.share,
            "trade_off": self.trade_off,
            "gossip": lambda number, *rest: [self.metrics["gossip"][("hop_ms", "complete_ms")[number]].values()],
            "health": lambda _, key, value: [[health[key]]],
            "manifest": lambda _, key, value: [[flatten(self.run.manifest)[key]]],
        }

    def what(self, name):
        if stream := self.scenario.attacks.get(name):
            return [stream.rate, stream.length]
        return [len(self.run.table("flows").filter(attack=1 + self.run.manifest["attack_numbers"].index(name)))]

    def attack(self, _, name, start, *rest):
        [when] = numbers(start)
        [span] = [a for a in self.run.manifest["attacks"] if a["name"] == name and a["start_s"] == when]
        start, end = pick(span, "start_s", "end_s")
        hosts = self.run.table("nodes").filter(pl.col("agent").is_in(span["agents"]))["name"].implode()
        during = self.scores.filter(
            pl.col("host").is_in(hosts), pl.col("window").is_between(start // self.window, end // self.window)
        )
        row, moment = [start], [[start, *self.what(name), end - start]]
        if faults := [f["how"] for f in self.faults if f["at_s"] < end and start < (f["until_s"] or end)]:
            moment.append(faults)
        for detector, result in self.detectors.items():
            [entry] = [entry for entry in result["per_attack"] if entry["start_s"] == start]
            own = during.filter(detector=detector).drop_nulls("score")
            if entry["caught"]:
                row.append(time := entry["time_to_detect_s"])
                began = self.began[detector].join(own, ["host", "window"], "semi")
                first = began.filter(pl.col("window") == (start + time + 1e-9) // self.window - 1)
                first = first.sort("decided_s", "agent").row(0, named=True)
                reason = self.reasons[detector, first["host"], first["window"]]
                moment.append([time, first["score"], result["threshold"], reason])
            elif entry["caught"] is None or own["alert"].any() or own.is_empty():
                moment.append(self.late(detector, hosts, end) if entry["caught"] is False else [])
            else:
                best = own.filter(pl.col("score") == pl.max("score"))
                moment.append(
                    [best["score"][0], OneOf(best["decided_s"]), result["threshold"], *self.late(detector, hosts, end)]
                )
        return [row, *moment]

    def late(self, detector, hosts, end):
        after = pl.col("window").is_between(end // self.window, (end + 30) // self.window, "right")
        times = self.began[detector].filter(pl.col("host").is_in(hosts), after)["decided_s"]
        return [OneOf(times - end)] if len(times) else []

    def find_alerts(self, detector):
        own = self.scores.filter(detector=detector).sort("host", "window")
        turn = pl.col("alert").rle_id().over("host")
        return (
            own.with_columns(turn=turn).filter("alert").group_by("host", "turn").agg(pl.all().first(), windows=pl.len())
        )

    def alert(self, _, time, detector, host, verdict, attack, lasted, score, reason):
        [when] = numbers(time)
        window = (when.expected + 0.05) // self.window - 1
        [own] = self.began[detector].filter(host=host, window=window).to_dicts()
        time, lasted = own["decided_s"], own["windows"] * self.window
        reason = self.reasons[detector, host, window]
        return [[time, lasted, own["score"], reason], [time, own["score"], lasted], *([[reason]] if reason else [])]

    def harm(self, number, *cells):
        attack = self.metrics["service"]["per_attack"][number]
        figures = [
            attack["start_s"],
            *(attack[when]["served"] for when in ("before", "during", "after")),
            attack["lost"],
        ]
        return [[*figures, *attack["lost_before_alert"].values()], figures]

    def action(self, number, *cells):
        own = self.run.table("actions").sort("start_s", "host", "action").row(number, named=True)
        return [pick(own, "start_s", "end_s", "target")] * 2

    def fault(self, number, *cells):
        fault = self.faults[number]
        effects = [*map(effect, fault["detectors"].values())]
        row = [*pick(fault, "how", "at_s", "until_s"), *(value for own in effects for value in own)]
        return [row, [*pick(fault, "at_s", "how"), *evidence(fault)], *effects]

    def share(self, _, host, balancer, *rest):
        flows, nodes = self.run.table("flows"), self.run.table("nodes").with_row_index("node")
        sharing = nodes.filter(pl.col("agent") >= 0)
        if balancer != "-":
            flows = flows.filter(target=nodes.filter(name=balancer)["node"][0])
            sharing = sharing.filter(pl.col("name").str.starts_with("web"))
        flows = flows.filter(pl.col("server").is_in(sharing["node"].to_list()))
        own = flows.filter(server=nodes.filter(name=host)["node"][0])
        return [[len(own), (own["attack"] > 0).sum(), len(flows), 1 / len(sharing), len(own) / len(flows)]]

    def trade_off(self, number, name, threshold, used, *rest):
        """The metrics have only the threshold that was used. The others must be as in the CSV."""
        keys = "threshold", "false_alerts_per_hour", "attacks", "caught", "time_to_detect_s"
        saved = pl.read_csv(self.run.folder / "tables/trade_off.csv").row(number, named=True)
        return [pick(self.detectors[name] if used == "yes" else saved, *keys)]


class OneOf:
    """Where hosts tie."""

    def __init__(self, values):
        self.values = [*values]

    def __eq__(self, shown):
        return shown in self.values

    def __repr__(self):
        return f"one of {self.values}"


def check_run(view, folder):
    expected = Expected(RunFolder(folder))
    page = view(folder)
    rows = check_page(page, expected.lines(), expected.tables())
    assert len(rows["attacks"]) == len(expected.first["per_attack"])
    assert len(rows["alerts"]) == sum(len(expected.began[name]) for name in expected.detectors)
    return page, rows


def test_a_run_with_a_warm_up_and_faults(view, small, tmp_path):
    liars = load(small).change(yaml.safe_load(LIARS))
    results = liars.run("simulate", tmp_path / "out", quiet=True)
    page, rows = check_run(view, results.folder)
    assert len(rows["attacks"]) == 3 and len(rows["faults"]) == 2
    poison = results.metrics["faults"][0]
    assert pick(poison, "where", "how", "undecided_windows", "datagrams_lost") == ["web5, web6", "mode loud", 0, 0]
    trusting = poison["detectors"]["cusum_pooled"]
    assert trusting["caught"] == 0 < trusting["attacks"] and trusting["false_alerts"] > 0
    assert f"cusum_pooled caught 0 of {trusting['attacks']} and raised" in page.inner_text("#verdict")

    results.metrics["detectors"]["cusum"]["per_attack"][-1]["time_to_detect_s"] += 0.2
    (results.folder / "metrics.json").write_text(json.dumps(results.metrics))
    changed = Expected(RunFolder(results.folder))
    with pytest.raises(AssertionError, match=r"again \| 0:01:4"):
        check_page(page, changed.lines(), changed.tables())


def test_a_run_with_servers_and_a_response(view, tmp_path):
    settings = "duration=75s", "attacks.hold.for=15s", "detectors.run=[always]"
    rules = "response=[{when: always, action: limit_new, where: balancer}, {when: always, action: close_idle}]"
    results = load("outage", *settings, rules).run("simulate", tmp_path, quiet=True)
    page, rows = check_run(view, results.folder)
    assert len(rows["harm"]) == 1 and results.metrics["service"]["served_under_attack"] < 0.8

    taken = {action: own["times"] for action, own in results.metrics["response"]["actions"].items() if own["times"]}
    assert Counter(row[2] for row in rows["actions"]) == taken and len(taken) == 2
    assert {f"action: {action}" for action in taken} < {*page.locator(".label").all_text_contents()}
    assert "The response (2 rules) was on" in page.inner_text("#verdict")

    page.click("#whole")
    lines = "Bokeh.documents[0].roots()[0].renderers.find((each) => each.glyph.type === 'MultiLine').data_source.data"
    times, heights = page.evaluate(f"[{lines}.xs.at(-2), {lines}.ys.at(-2)]")
    table = results.table("service").filter(pl.col("requests") > 0)
    drawn = dict(zip(times, heights, strict=True))
    lost = 1 - table["served"] / table["requests"]
    lower = [(drawn[start + 3] - heights[0]) / 42 for start in table["start_s"]]  # as a share of the lane's height
    assert lower == pytest.approx([*(lost - lost[0])], abs=0.01) and lost.max() - lost.min() > 0.2


def test_a_replay(view, tmp_path):
    log = "start,duration,src,dst,sport,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back,label\n"
    for second in range(0, 1200, 2):
        for number in range(9 if second % 100 > 88 else 1):
            ends, label = f"192.0.2.{second % 3 + 1},198.51.100.{second % 4 + 1}", "flood" if number else "benign"
            log += f"{second}.{number},0.5,{ends},{4000 + second + number},80,6,closed,5,5,600,4000,{label}\n"
    (tmp_path / "flows.csv").write_text(log)
    replay = load("replay", "detectors={run: [cusum, any_flow], false_alerts: 60/h}", data=tmp_path / "flows.csv")
    _, rows = check_run(view, replay.run("simulate", tmp_path / "out", quiet=True).folder)
    assert len(rows["attacks"]) > 1


def test_a_sweep_and_which_cell_a_page_is_of(view, small, tmp_path, monkeypatch):
    changes = {"duration": "40s", "detectors.run": ["cusum_pooled", "any_flow"]}
    changes["sweep"] = {"attacks.flood.rate": ["9/s", "60/s"], "seed": [1, 2]}
    monkeypatch.setattr(sweep, "run_together", lambda cells, _: [(cell, cell.run(View())) for cell in cells])
    metrics = load(small).change(changes).run("simulate", tmp_path, quiet=True).metrics
    groups, cells = metrics["groups"], metrics["cells"]

    def group(rate):
        return next(group for group in groups if rate == group["values"]["attacks.flood.rate"])

    def sentence(rate):
        first, baseline = group(rate)["detectors"].values()
        lead = [rate, group(rate)["runs"], 3600 * first["attack_free_hours"]]
        return [*lead, *in_words(first), *in_words(baseline), first["sooner"], *first["sooner_interval"]]

    def summary(number, name, *rest):
        own = groups[number // 2]["detectors"][name]
        values = pick(own, "caught", "attacks", "time_to_detect_s") + own["time_to_detect_interval"]
        values += [own["false_alerts_per_hour"], *own["false_alerts_interval"], own["sooner"]]
        return [values + [end for end in own["sooner_interval"] or [] if end < 10_000]]

    scale = "agents", "slowdown", "coverage", "hop_ms", "complete_ms", "complete_p99_ms", "cpu_share"
    lines = {
        r"\d+ cells$": [len(cells)],
        r"cusum_pooled cannot be told apart": [
            sum(g["detectors"]["cusum_pooled"]["verdict"] == "inconclusive" for g in groups),
            len(groups),
        ],
        r"attacks.flood.rate=(\S+) \(": sentence,
        r"attacks.flood.rate=(\S+): ": lambda rate: [rate, group(rate)["runs"]],
        r"Simulated: ": [len(cells)],
        r"Against baseline": [1, 0.02, 0.05],
        r"Significantly over.*\((\S+)/h": lambda _: [
            OneOf(g["detectors"]["any_flow"]["false_alerts_per_hour"] for g in groups)
        ],
    }
    tables = {
        "summary": summary,
        "by_attack": lambda n, _, name, *rest: [[*groups[n]["values"].values(), *totals(groups[n]["detectors"], name)]],
        "scalability": lambda n, *rest: [[*groups[n]["values"].values(), *pick(metrics["scalability"][n], *scale)]],
        "cells": lambda n, *rest: [[n + 1, *cells[n]["values"].values()]],
    }
    rows = check_page(view(tmp_path), lines, tables)
    assert [*map(len, rows.values())] == [4, 2, 2, 4]
    assert {"curve_attacks.flood.rate_1", "gossip_cost"} == {path.stem for path in tmp_path.glob("figures/*")}

    third = tmp_path / cells[2]["folder"]
    written = (third / "report.html").read_text()
    assert '"subtitle">Cell 0003 of a sweep: attacks.flood.rate=60/s, seed=1<' in written
    (third / "report.html").unlink()
    assert make_reports([third], None, View()).read_text() == written
