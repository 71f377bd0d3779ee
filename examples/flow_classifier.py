"""A scikit-learn classifier of single flows, whose verdicts are pooled over the peer group."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

COLUMNS = ["proto", "dport", "packets_out", "packets_back", "bytes_out", "bytes_back", "flags_out", "flags_back"]


def describe(flows):
    """A row for each flow. It takes the table of `fit` and the record array of a window alike."""
    return np.column_stack([*(flows[name] for name in COLUMNS), flows["last"] - flows["first"]])


class FlowClassifier:
    needs = "flows"

    def __init__(self, leaves=64):
        self.tree = DecisionTreeClassifier(max_leaf_nodes=leaves, min_samples_leaf=20)

    def fit(self, train, validation, flows):
        flows = flows.sample(min(len(flows), 300_000), seed=0)
        self.tree.fit(describe(flows), flows["label"] == 1)

    def share(self, window):
        self.flows = len(window.flows)
        # The tree's classes are False and True, or False alone if it has seen no attack.
        self.suspect = (self.tree.predict_proba(describe(window.flows)) @ self.tree.classes_).sum() if self.flows else 0
        return [self.suspect, self.flows]

    def score(self, window, peers):
        suspect = self.suspect + sum(peer.values[0] for peer in peers)
        flows = self.flows + sum(peer.values[1] for peer in peers)
        return suspect / (flows + 10)  # the 10 keeps a few odd flows on quiet hosts from raising an alert

    def explain(self):
        return f"about {self.suspect:.1f} of this host's {self.flows} flows look like an attack"
