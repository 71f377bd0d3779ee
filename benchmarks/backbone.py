"""Prints a scenario with many organisations on a published backbone: python -m benchmarks.backbone FILE"""

import argparse
from pathlib import Path

from testbed.config.document import dump
from topology.wan.files import read_backbone


def scenario(backbone, organisations, hosts):
    """They are dealt round the routers. Each has the layout and the traffic of one in consortium.yaml."""
    routers, names = read_backbone(backbone)[0], [f"org{number + 1}" for number in range(organisations)]
    lans = {
        f"{name}_lan": {"router": routers[number % len(routers)], "hosts": {f"{name}_web": hosts}}
        for number, name in enumerate(names)
    }
    gates = {f"{name}_gate": {"hides": f"{name}_lan", "forward": {80: f"{name}_portal"}} for name in names}
    portals = [f"{name}_portal" for name in names]
    logins = {"kind": "http", "from": "public", "to": portals, "rate": f"{organisations * hosts}/s", "abandon": "10%"}
    campaign = {"kind": "abandoned_connections", "from": "bot", "to": [*portals], "at": "20s", "for": "30s"}
    return {
        "name": "backbone",
        "duration": "60s",
        "topology": {
            "backbone": str(backbone.resolve()),
            "subnets": {"public": {"hosts": {"client": 20, "bot": 5}}} | lans,
            "balancers": {f"{name}_portal": {"backends": f"{name}_web"} for name in names},
            "nat": {"carrier": {"hides": "public"}} | gates,
            "links": {"default": {"delay": "0.5ms"}},
        },
        "organisations": {name: f"{name}_lan" for name in names},
        "traffic": {"logins": logins},
        "attacks": {"campaign": campaign | {"rate": f"{0.05 * organisations * hosts:g}/s"}},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backbone", description=__doc__.partition(":")[0])
    parser.add_argument("file", type=Path, help="GraphML, GML or node-link JSON")
    parser.add_argument("--organisations", type=int, default=40)
    parser.add_argument("--hosts", type=int, default=5, help="in each")
    arguments = parser.parse_args()
    print(dump(scenario(arguments.file, arguments.organisations, arguments.hosts)))
