"""The entropy of source addresses over a peer group, from Count-Min sketches that its hosts gossip."""

from ipaddress import IPv4Address

import numpy as np


class Entropy:
    """Alerts when the sources of flows become more concentrated, or more scattered, than they have been."""

    needs = "flows"

    def __init__(self, depth=4, width=256, memory=200):
        self.depth, self.width, self.memory = depth, width, memory
        # Multiply-shift hashing. Every host has the same multipliers, so that sketches can be added.
        self.multipliers = np.random.default_rng(0).integers(2**64, size=(depth, 1), dtype=np.uint64) | 1
        self.usual, self.windows = 0.0, 0

    def cells(self, addresses):
        """(depth, addresses): the counters of each address, as places in the flattened sketch."""
        columns = (self.multipliers * addresses >> 32) * self.width >> 32
        return columns.astype(int) + self.width * np.arange(self.depth)[:, None]

    def share(self, window):
        self.sources = window.flows["src"][window.flows["inbound"]]
        self.own = np.bincount(self.cells(self.sources).ravel(), minlength=self.depth * self.width)
        return self.own.astype("<u4").tobytes()

    def score(self, window, peers):
        self.pooled = self.own + sum(np.frombuffer(peer.payload, "<u4") for peer in peers)
        rows = self.pooled.reshape(self.depth, self.width)
        self.flows = rows[0].sum()
        shares = rows / max(self.flows, 1)
        # Collisions can only lower a row's entropy, so the highest is the best estimate.
        self.entropy = -(shares * np.log2(np.where(rows, shares, 1))).sum(axis=1).min()
        self.windows += 1
        self.usual += (self.entropy - self.usual) / min(self.windows, self.memory)
        return abs(self.entropy - self.usual) * self.flows**0.5

    def explain(self):
        line = f"{self.entropy:.2f} bits, usually {self.usual:.2f}"
        if not len(self.sources):
            return line
        counts = self.pooled[self.cells(self.sources)].min(axis=0)
        busiest = IPv4Address(int(self.sources[counts.argmax()]))
        return f"{line}; {busiest} has up to {counts.max()} of {self.flows} flows"
