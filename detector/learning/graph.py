"""Turning a peer group's messages into an embedding for each host.

The graph is made of peer groups: hosts with the same number in `peer_group` hear each other. Tensors are
(graphs, N, ...).
"""

import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional

EMBEDDING = 16


def adjacency(peer_group: Tensor) -> Tensor:
    return peer_group.unsqueeze(-1) == peer_group.unsqueeze(-2)


def group_mean(values: Tensor, adjacent: Tensor) -> Tensor:
    weights = adjacent.to(values.dtype)
    return weights @ values / weights.sum(dim=-1, keepdim=True)


class Mean(nn.Module):
    """The plain neighbour mean."""

    def __init__(self, message: int) -> None:
        super().__init__()
        self.size = message

    def forward(self, messages: Tensor, adjacent: Tensor) -> Tensor:
        return group_mean(messages, adjacent)


class _Attention(nn.Module):
    """PyG's dense layer with one head and no added loops, in fewer passes over the N x N scores.

    It keeps only that layer's weights, so that a trained model loads without PyG, whose import takes a second.
    """

    def __init__(self, inputs: int, dropout: float) -> None:
        super().__init__()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script` is ")  # deprecated, and PyG still calls it
            from torch_geometric.nn.dense import DenseGATConv
        stock = DenseGATConv(inputs, EMBEDDING)
        self.att_src, self.att_dst, self.bias, self.weight = stock.att_src, stock.att_dst, stock.bias, stock.lin.weight
        self.negative_slope, self.dropout = stock.negative_slope, dropout

    def forward(self, nodes: Tensor, adjacent: Tensor) -> Tensor:
        nodes = functional.linear(nodes, self.weight)
        source, target = (torch.cat([self.att_src, self.att_dst]).view(2, -1) @ nodes.mT).unbind(1)
        # (graphs, source, target): on small peer groups, a softmax along the last axis is the slow one.
        scores = functional.leaky_relu_(source.unsqueeze(-1) + target.unsqueeze(-2), self.negative_slope)
        weights = (scores + torch.where(adjacent.mT, 0.0, -torch.inf)).softmax(dim=-2).mT
        if self.dropout:  # in the stock layout, so that a seed drops the same edges
            weights = functional.dropout(weights.contiguous(), self.dropout, self.training)
        return torch.baddbmm(self.bias, weights, nodes)


class Gat(nn.Module):
    """Two GAT layers. Without the residual connections every host of a peer group would get one embedding."""

    def __init__(self, message: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.size = EMBEDDING
        self.first, self.second = _Attention(message, dropout), _Attention(EMBEDDING, dropout)
        self.skip = nn.Linear(message, EMBEDDING, bias=False)

    def forward(self, messages: Tensor, adjacent: Tensor) -> Tensor:
        hidden = functional.elu(self.first(messages, adjacent) + self.skip(messages))
        return self.second(hidden, adjacent) + hidden


def infomax_loss(encoder: nn.Module, messages: Tensor, adjacent: Tensor, real: Tensor) -> Tensor:
    """Deep Graph Infomax with a dot-product discriminator; chance is 2 ln 2. `real` masks out padding.

    Negatives shuffle rows across all the graphs at hand: within one peer group, a shuffle changes nothing.
    """
    corrupted = messages.clone()
    corrupted[real] = messages[real][torch.randperm(int(real.sum()))]
    positive, negative = encoder(messages, adjacent), encoder(corrupted, adjacent)
    summary = torch.sigmoid(group_mean(positive, adjacent))
    matches, mismatches = ((embedding * summary).sum(dim=-1)[real] for embedding in (positive, negative))
    return (functional.softplus(-matches) + functional.softplus(mismatches)).mean()


def embed_views(encoder: nn.Module, messages: Tensor, heard: Tensor, own: Tensor) -> Tensor:
    """(H, W, size): each host runs the encoder on just the messages that it heard.

    `messages` is (N, W, D), `heard` (H, W, N) and `own` (H,).
    """
    by_window, count = messages.transpose(0, 1), len(messages)
    embeddings = encoder(by_window, torch.ones(1, count, count, dtype=torch.bool)).transpose(0, 1)[own]
    hosts, windows = torch.nonzero(~heard.all(dim=2), as_tuple=True)
    if len(hosts):
        # Hosts that heard the same peers in a window share one pass.
        views, view_of = torch.column_stack([windows, heard[hosts, windows]]).unique(dim=0, return_inverse=True)
        passes = [
            encoder(by_window[part[:, 0]], adjacency(part[:, 1:])) for part in views.split(1 + 1_000_000 // count**2)
        ]
        embeddings[hosts, windows] = torch.cat(passes)[view_of, own[hosts]]
    return embeddings
