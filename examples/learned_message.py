"""A PyTorch model that learns what to tell its peers: the loss of each host trains the messages of all."""

import torch
from torch import nn


class LearnedMessage(nn.Module):
    def __init__(self, floats=4, hidden=32, steps=300):
        super().__init__()
        self.floats, self.hidden, self.steps = floats, hidden, steps

    def fit(self, train, validation, peer_groups):
        self.names = train.drop("episode", "host", "window", "label").columns
        group_of = {host: number for number, hosts in enumerate(peer_groups) for host in hosts}
        train = train.with_columns(group=train["host"].replace_strict(group_of))
        # Rows with the same number are the hosts of one peer group in one window.
        meeting = torch.tensor(train.select("episode", "window", "group").to_struct().rank("dense").to_list()) - 1
        features = torch.tensor(train.select(self.names).to_numpy(), dtype=torch.float32).log1p()
        attacked = torch.tensor((train["label"] == 1).to_numpy(), dtype=torch.float32)
        self.mean, self.spread = features.mean(0), features.std(0) + 0.1
        self.encoder = self.network(len(self.names), self.floats)
        self.head = self.network(2 * self.floats, 1)
        optimiser = torch.optim.Adam(self.parameters(), 0.01)
        meetings = int(meeting.max()) + 1
        for _ in range(self.steps):
            rows = torch.where((torch.rand(meetings) < 256 / meetings)[meeting])[0]
            messages, among = self.encode(features[rows]), meeting[rows].unique(return_inverse=True)[1]
            totals = torch.zeros(int(among.max()) + 1, self.floats).index_add(0, among, messages)
            logits = self.judge(messages, (totals / among.bincount()[:, None])[among])
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, attacked[rows]).backward()
            optimiser.step()
        optimiser.zero_grad()

    def network(self, inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, self.hidden), nn.ReLU(), nn.Linear(self.hidden, outputs))

    def encode(self, features):
        return self.encoder((features - self.mean) / self.spread)

    def judge(self, own, pooled):
        return self.head(torch.cat([own, pooled], dim=-1))[..., 0]

    @torch.no_grad()
    def share(self, window):
        self.message = self.encode(torch.tensor([window[name] for name in self.names]).log1p())
        return self.message.tolist()

    @torch.no_grad()
    def score(self, window, peers):
        pooled = torch.tensor([self.message.tolist(), *(peer.values for peer in peers)]).mean(0)
        return self.judge(self.message, pooled).item()
