"""Two of scikit-learn's outlier detectors, which need no attack labels, on the sum of a peer group's counts.

Both read each count's distance from what is usual for so many flows, averaged over the last few windows.
"""

from collections import deque

import numpy as np
import polars as pl
from sklearn.covariance import EmpiricalCovariance
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest


class Pooled:
    depends_on = []

    def __init__(self, windows=8, most=4.0):
        self.recent, self.most = deque(maxlen=windows), most  # `most` bounds what one window adds, in deviations

    def fit(self, train, validation, peer_groups):
        self.names = train.columns[train.columns.index("packets_in") : train.columns.index("ports") + 1]
        self.flows = np.isin(self.names, ["flows_in", "flows_out"])
        group = pl.col("host").replace_strict({host: n for n, hosts in enumerate(peer_groups) for host in hosts})
        sums = train.group_by("episode", group, "window").agg(pl.col(self.names).sum(), pl.col("label").max())
        benign = sums.filter(pl.col("label").fill_null(0) <= 0).sort("episode", "host", "window")[self.names].to_numpy()
        self.per_flow = benign.sum(axis=0) / max(benign[:, self.flows].sum(), 1)
        self.spread = self.distances(benign).std(axis=0) + 0.05
        means = np.lib.stride_tricks.sliding_window_view(self.scaled(benign), self.recent.maxlen, axis=0).mean(axis=2)
        # Without a little noise, neither model could tell that a count which never varied has moved.
        noise = np.random.default_rng(0).normal(size=means.shape) * (means.std(axis=0) + 0.05)
        self.learn(means, noise)

    def distances(self, counts):
        flows = counts @ self.flows[:, None]
        return (counts - flows * self.per_flow) / np.sqrt(flows + 1)

    def scaled(self, counts):
        return np.clip(self.distances(counts) / self.spread, -self.most, self.most)

    def share(self, window):
        return [window[name] for name in self.names]

    def score(self, window, peers):
        self.recent.append(self.scaled(np.sum([self.share(window), *(peer.values for peer in peers)], axis=0)))
        return self.oddness(sum(self.recent) / self.recent.maxlen)


class Mahalanobis(Pooled):
    def learn(self, means, noise):
        self.model = EmpiricalCovariance().fit(means + 0.03 * noise)

    def oddness(self, row):
        return (row - self.model.location_) @ self.model.precision_ @ (row - self.model.location_)


class Forest(Pooled):
    """An Isolation Forest on whitened rows. Its trees are walked here, as scikit-learn takes milliseconds a call."""

    def __init__(self, windows=8, most=np.inf):
        super().__init__(windows, most)

    def learn(self, means, noise):
        pca = PCA(whiten=True).fit(rows := means + 0.1 * noise)
        self.centre, self.whiten = pca.mean_, pca.components_.T / np.sqrt(pca.explained_variance_)
        forest = IsolationForest(n_estimators=50, max_samples=min(4096, len(rows))).fit(pca.transform(rows))
        trees = [tree.tree_ for tree in forest.estimators_]
        self.roots, self.depth = np.cumsum([0, *(t.node_count for t in trees[:-1])]), max(t.max_depth for t in trees)
        self.feature, self.threshold, left, right, size = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("feature", "threshold", "children_left", "children_right", "n_node_samples")
        )
        root = self.roots.repeat([tree.node_count for tree in trees])
        self.left, self.right = (np.where(side < 0, np.arange(len(root)), root + side) for side in (left, right))
        unsplit = np.where(size > 2, 2 * (np.log(np.maximum(size - 1, 1)) + np.euler_gamma) - 2 + 2 / size, size - 1)
        self.length = np.concatenate([tree.compute_node_depths() for tree in trees]) + unsplit

    def oddness(self, row):
        row, nodes = (row - self.centre) @ self.whiten, self.roots
        for _ in range(self.depth):
            nodes = np.where(row[self.feature[nodes]] <= self.threshold[nodes], self.left[nodes], self.right[nodes])
        return -self.length[nodes].mean()
