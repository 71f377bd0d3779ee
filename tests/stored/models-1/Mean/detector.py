class Mean:
    def fit(self, train, validation):
        self.usual = train.filter(label=0)["syns"].mean()

    def share(self, window):
        return [window["syns"], 2**24 + 1]

    def score(self, window, peers):
        return window["syns"] + sum(peer.values[0] + peer.values[1] % 2 for peer in peers) - self.usual
