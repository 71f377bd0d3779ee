"""A detector of your own: testbed run behind-nat --engine simulate --set 'detectors.run=[FILE:Abandoned]'"""


class Abandoned:
    """Sums, over the subnet and over time, how many more connections were abandoned than is usual."""

    def __init__(self, drift=0.7):
        self.drift = drift
        self.total = 0.0

    def fit(self, train, validation):
        benign = train.filter(label=0)
        self.usual = benign["abandoned"].sum() / benign["asked"].sum()

    def share(self, window):
        return [window["abandoned"], window["asked"]]

    def score(self, window, peers):
        rows = [self.share(window), *(peer.values for peer in peers if peer.age == 0)]
        abandoned, asked = (sum(column) for column in zip(*rows, strict=True))
        expected = self.usual * asked
        score = self.total + (abandoned - expected) / (expected + 1) ** 0.5 - self.drift
        self.total = min(max(score, 0.0), 5.0)
        return score
