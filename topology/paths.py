"""The links that lie between two hosts. Everything that follows a packet's way asks here.

A path has four stages: the sender's own link, its subnet's uplink, the receiver's uplink, and the receiver's own
link. Each is given as a link direction, or as SKIPPED for the two uplinks when both hosts are in one subnet.
Direction 2 * link points towards the router, and 2 * link + 1 away from it. If the two subnets are at different
routers, the links of a route (topology/wan/backbone.py) lie between the two uplinks.
"""

from typing import Any

import numpy as np

STAGES, SKIPPED = 4, -1
# A node's row in the table: its subnet, and its own link and its uplink in the direction of the router.
PATH = np.dtype([("subnet", "i4"), ("own", "i4"), ("uplink", "i4")])


def path_table(owner: np.ndarray, subnet: np.ndarray, hosts: int) -> np.ndarray:
    table = np.zeros(len(owner), PATH)
    table["subnet"], table["own"], table["uplink"] = subnet, 2 * owner, 2 * (hosts + subnet)
    return table


def directions(sender: Any, receiver: Any) -> tuple[Any, Any, Any, Any]:
    """The four stages between two rows of the table, or between two arrays of rows. Compiled loops call it too."""
    routed = sender["subnet"] != receiver["subnet"]
    up, down = routed * (sender["uplink"] + 1) + SKIPPED, routed * (receiver["uplink"] + 2) + SKIPPED
    return sender["own"], up, down, receiver["own"] + 1
