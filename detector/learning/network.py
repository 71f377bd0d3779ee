"""The learning detector's network.

    features -> digest -> message ~~ gossip ~~> graph encoder -> embedding
    digest and embedding -> LSTM -> evidence -> running odds -> log-odds of alerting

Shapes: R rows, N hosts in a row, T windows.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.interface import Arrays
from detector.learning.graph import Gat, Mean, adjacency
from detector.learning.running_odds import LOG_ONSET, RunningOdds
from detector.settings import LearnerOptions
from detector.window import FEATURES

MESSAGE_BOUND = 8.0
DIGEST = 16
_ODDS = 2  # for each kind: at first one for this host's own evidence, and one for its peer group's


class Network(nn.Module):
    def __init__(self, options: LearnerOptions, features: int = len(FEATURES), kinds: int = 1) -> None:
        super().__init__()
        self._hidden, self._kinds = options.hidden, kinds
        self.width = options.hidden + _ODDS * kinds  # of what the heads read
        self.state_size = self.width + options.hidden
        self.digest, inputs = nn.Linear(features, DIGEST, bias=False), DIGEST
        self.graph: Gat | Mean | None = None
        if options.graph != "none":
            self.encode = nn.Linear(DIGEST, options.message)
            self.graph = Mean(options.message) if options.graph == "mean" else Gat(options.message)
            self.graph.requires_grad_(options.graph != "untrained_gat")
            inputs += self.graph.size + 1
        self.core = (
            nn.LSTM(inputs, options.hidden, batch_first=True) if options.memory else nn.Linear(inputs, options.hidden)
        )
        self.evidence = nn.Linear(inputs + options.hidden, _ODDS * kinds)
        self.policy = nn.Linear(options.hidden, 1)
        self.observed = inputs
        self._damp()

    def forget(self) -> None:
        """A new policy, to be trained. What makes and reads messages stays."""
        for part in self.deciding():
            part.requires_grad_(True).reset_parameters()
        self._damp()

    def deciding(self) -> tuple[nn.LSTM | nn.Linear, ...]:
        return self.core, self.evidence, self.policy

    def named_weights(self) -> dict[str, Tensor]:
        """Every parameter, under the name that it has in a saved model."""
        named: dict[str, Tensor] = {"digest.weights": self.digest.weight}
        dense = {"evidence": self.evidence, "alert": self.policy}
        if isinstance(core := self.core, nn.Linear):
            dense["hidden"] = core
        else:
            names = "input_weights", "hidden_weights", "input_bias", "hidden_bias"
            named |= {f"lstm.{name}": weights for name, weights in zip(names, core.parameters(), strict=True)}
        if self.graph:
            dense["message"] = self.encode
        if isinstance(self.graph, Gat):
            named["gat.skip"] = self.graph.skip.weight
            for name, layer in (("gat1", self.graph.first), ("gat2", self.graph.second)):
                named |= {f"{name}.weights": layer.weight, f"{name}.bias": layer.bias}
                named |= {f"{name}.source": layer.att_src, f"{name}.target": layer.att_dst}
        for name, part in dense.items():
            named |= {f"{name}.weights": part.weight, f"{name}.bias": part.bias}
        return named

    def save(self) -> Arrays:
        return {name: weights.detach().numpy() for name, weights in self.named_weights().items()}

    @staticmethod
    def restored(options: LearnerOptions, saved: Arrays) -> "Network":
        network = Network(options, saved["digest.weights"].shape[1], len(saved["evidence.bias"]) // _ODDS)
        network.eval().requires_grad_(False)
        for name, weights in network.named_weights().items():
            weights.copy_(torch.tensor(saved[name]).view_as(weights))
        return network

    def _damp(self) -> None:
        self.evidence.weight.data *= 0.3
        self.evidence.bias.data[:] = -0.5
        self.policy.weight.data *= 0.1

    @torch.no_grad()
    def start_from(self, discriminants: np.ndarray) -> None:
        """Begin as a linear detector: each (kinds, features) direction feeds one number of the digest and of
        the message, and then one kind's running odds directly and another through the peer group's mean."""
        kinds = torch.arange(len(discriminants))
        self.digest.weight[kinds] = torch.tensor(discriminants, dtype=torch.float32)
        self.evidence.weight[kinds, kinds] = 0.7
        if self.graph:
            self.encode.weight[kinds], self.encode.bias[kinds] = torch.eye(DIGEST)[kinds], 0
            self.evidence.weight[len(kinds) + kinds, DIGEST + kinds] = 1.5
        if isinstance(self.graph, Gat) and self.graph.skip.weight.requires_grad:
            for parameter in self.graph.parameters():
                parameter.mul_(0.2)
            self.graph.first.weight += torch.eye(*self.graph.first.weight.shape)

    def message(self, features: Tensor) -> Tensor:
        return MESSAGE_BOUND * torch.tanh(self.encode(self.digest(features)) / MESSAGE_BOUND)

    def graphs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Messages and adjacency, with one graph for each row and window."""
        messages = self.message(inputs["features"]).transpose(1, 2).flatten(0, 1)
        return messages, adjacency(inputs["peer_group"].transpose(1, 2).flatten(0, 1))

    def forward(self, inputs: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        features, around = inputs["features"], None
        rows, hosts, steps = features.shape[:3]
        if self.graph:
            messages, adjacent = self.graphs(inputs)
            around = context(self.graph(messages, adjacent), adjacent)
            around = around.unflatten(0, (rows, steps)).transpose(1, 2).flatten(0, 1)
        hidden, state = self.think(self.observe(features.flatten(0, 1), around), state.flatten(0, 1))
        return hidden.unflatten(0, (rows, hosts)), state.unflatten(0, (rows, hosts))

    def observe(self, features: Tensor, around: Tensor | None) -> Tensor:
        return self.digest(features) if around is None else torch.cat([self.digest(features), around], dim=2)

    def think(self, observation: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From (hosts, T, observed) and (hosts, state_size): what the heads read, and the state afterwards."""
        if isinstance(self.core, nn.Linear):
            hidden = torch.tanh(self.core(observation))
            return torch.cat([hidden, self.evidence(torch.cat([observation, hidden], dim=2)) + LOG_ONSET], dim=2), state
        *memory, carried = state.split([self._hidden, self._hidden, self.width - self._hidden], dim=1)
        hidden, after = self.core(observation, tuple(half[None].contiguous() for half in memory))
        odds_by_kind, carried = RunningOdds.apply(self.evidence(torch.cat([observation, hidden], dim=2)), carried)
        read = torch.cat([hidden, odds_by_kind + LOG_ONSET], dim=2)
        return read, torch.cat([after[0][0], after[1][0], carried], dim=1)

    def logit(self, read: Tensor) -> Tensor:
        return self.policy(read[..., : self._hidden])[..., 0] + read[..., self._hidden :].logsumexp(dim=-1)

    def kind_logits(self, read: Tensor) -> Tensor:
        """Benign, then each kind."""
        by_kind = read[..., self._hidden :].unflatten(-1, (_ODDS, self._kinds)).logsumexp(dim=-2)
        return functional.pad(by_kind, (1, 0))


def context(embedding: Tensor, heard: Tensor) -> Tensor:
    """The embedding, and how noisy a mean over that many hosts is."""
    return torch.cat([embedding, heard.sum(dim=-1, keepdim=True).rsqrt()], dim=-1)
