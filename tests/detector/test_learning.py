import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch.nn.utils import parameters_to_vector
from torch_geometric.nn import GATConv

from detector.interface import Episode, TrainingData, score_episode, score_peer_group
from detector.learning.graph import Gat, embed_views, infomax_loss
from detector.learning.learner import Learner
from detector.learning.network import Network
from detector.learning.online import Host, Online
from detector.learning.ppo import CHUNK, RecurrentPPO
from detector.learning.running_odds import RunningOdds
from detector.settings import LearnerOptions
from detector.window import FEATURES


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def memory_task(rows):
    """A cue shows for one step; three steps later the right action is to say whether it did."""
    cue = torch.rand(rows, 1, 2 * CHUNK) < 0.5
    features = torch.zeros(rows, 1, 2 * CHUNK, len(FEATURES))
    features[..., 0] = 4.0 * cue - 2
    label = cue.roll(3, dims=2).to(torch.int8)
    label[..., :3] = -1
    return {"features": features, "label": label}


def accuracy_after_training(memory):
    """From rewards alone, with no supervised loss."""
    network = Network(LearnerOptions(graph="none", memory=memory))
    trainer = RecurrentPPO(network, network.width, 0.01)
    for _ in range(120):
        chunks, _ = trainer.roll_out(memory_task(64), torch.zeros(64, 1, network.state_size))
        for picked in torch.randperm(len(chunks)).chunk(2):
            trainer.learn(chunks, picked)
    task = memory_task(200)
    alerts = network.logit(network(task, torch.zeros(200, 1, network.state_size))[0]) > 0
    return (alerts == task["label"])[task["label"] >= 0].float().mean()


def test_recurrent_ppo_solves_a_memory_task_that_a_feed_forward_policy_fails():
    assert accuracy_after_training(memory=True) > 0.97
    assert accuracy_after_training(memory=False) < 0.55


def test_an_update_sees_the_probabilities_that_the_policy_acted_on():
    network = Network(LearnerOptions())
    trainer = RecurrentPPO(network, network.width, 0.01)
    shape = (3, 4, 3 * CHUNK)
    inputs = {
        "features": torch.randn(*shape, len(FEATURES)),
        "label": torch.zeros(shape),
        "peer_group": torch.randint(2, shape),
    }
    chunks, _ = trainer.roll_out(inputs, torch.zeros(3, 4, network.state_size))
    picked = torch.randperm(len(chunks))
    again = trainer.policy.dist_fn(network.logit(trainer.replay(chunks, picked)[1])).log_prob(chunks.action[picked])
    assert torch.allclose(again, chunks.log_probability[picked], atol=1e-5)
    assert chunks.state[3:].abs().min() > 0  # later chunks start from what the earlier ones left


def centrally(gat, messages):
    """The same weights in the stock sparse layers, on one whole peer group."""
    edges, layers = torch.cartesian_prod(*[torch.arange(len(messages))] * 2).T, []
    for dense in (gat.first, gat.second):
        layers.append(GATConv(*dense.weight.T.shape))
        layers[-1].load_state_dict(
            {"att_src": dense.att_src[0], "att_dst": dense.att_dst[0], "bias": dense.bias, "lin.weight": dense.weight}
        )
    hidden = torch.nn.functional.elu(layers[0](messages, edges) + gat.skip(messages))
    return layers[1](hidden, edges) + hidden


@given(st.integers(1, 7), st.floats(0, 1), st.integers(0, 99))
def test_a_hosts_embedding_is_the_central_one_of_the_peers_it_heard(hosts, coverage, seed):
    torch.manual_seed(seed)
    gat, messages = Gat(5), torch.randn(hosts, 3, 5)
    heard = (torch.rand(hosts, 3, hosts) <= coverage) | torch.eye(hosts, dtype=torch.bool)[:, None]
    embeddings = embed_views(gat, messages, heard, torch.arange(hosts))
    for host in range(hosts):
        for window in range(3):
            view = heard[host, window]
            expected = centrally(gat, messages[view, window])[view[:host].sum()]
            assert torch.allclose(embeddings[host, window], expected, atol=1e-4)


def test_infomax_falls_well_below_chance_on_one_subnet(make_site):
    from detector.scaling import Scaler
    from testbed.plan.seeds import Purpose
    from testbed.training.data_set import DataSet

    site = make_site()
    episodes = DataSet(site, Purpose.TRAIN, lambda *_: None).episodes(site.peer_group == 0)[:8]
    windows = Scaler.fitted(episodes)(np.concatenate([episode.windows for episode in episodes], axis=1))
    graphs, network = torch.from_numpy(windows).transpose(0, 1), Network(LearnerOptions())
    optimiser, peer_group = torch.optim.Adam(network.parameters(), 0.01), torch.ones(1, 6, 6, dtype=torch.bool)

    def loss(features):
        return infomax_loss(
            network.graph, network.message(features), peer_group, torch.ones(len(features), 6, dtype=torch.bool)
        )

    for _ in range(300):
        optimiser.zero_grad()
        loss(graphs[torch.randint(2400, (64,))]).backward()
        optimiser.step()
    assert loss(graphs[2400:]) < 0.6 * 2 * math.log(2)


def training():
    """Two subnets. The first feature rises under attack in one, and falls in the other."""
    rng, subnet = np.random.default_rng(0), np.array([0, 0, 0, 1, 1, 1])
    label = (rng.random((8, 6, 12)) < 0.3).repeat(10, axis=2).astype(np.int8)
    windows = rng.normal(size=(*label.shape, 4)).astype(np.float32)
    windows[..., 0] += 2 * label * np.where(subnet, -1, 1)[:, None]
    episodes = [Episode(list("abcdef"), subnet, *pair) for pair in zip(windows, label, strict=True)]

    def evaluate(scores, _):
        return 0, np.quantile(np.array(scores)[label[1:] == 0], 0.99)

    return TrainingData(lambda: episodes[1:], lambda: episodes[1:2], evaluate, 3.0, 0, lambda _: None), episodes[0]


@pytest.mark.parametrize(("policy", "count"), [("shared", 1), ("subnet", 2), ("host", 6)])
def test_hosts_act_on_the_policy_that_is_theirs(policy, count):
    data_set, unseen = training()
    learner = Learner(LearnerOptions(policy=policy, updates=100))
    learner.fit(data_set)
    assert roc_auc_score(unseen.label.ravel(), score_episode(learner, unseen).ravel()) > 0.85
    alike = Episode(unseen.names, np.zeros(6), unseen.windows[[0] * 6], unseen.label)
    assert len(np.unique(score_episode(learner, alike).round(2), axis=0)) == count


def test_encoders_that_go_on_learning_are_kept_together_by_averaging(monkeypatch):
    data_set, unseen = training()
    learner = Learner(LearnerOptions(online=True, updates=30))
    learner.fit(data_set)

    def moved_and_apart():
        online, heard = Online(learner), np.random.default_rng(0).random((6, 120, 6)) < 0.6
        state = online.start(unseen.names)
        score_peer_group(online, unseen.names, unseen.windows, heard | np.eye(6, dtype=bool)[:, None], state)
        weights = torch.stack([parameters_to_vector(host.graph.parameters()) for host in state])
        return (weights.mean(dim=0) - state[0].trained).norm(), weights.std(dim=0).norm()

    moved, together = moved_and_apart()
    monkeypatch.setattr(Host, "average", lambda *_: None)
    assert together < 0.6 * moved_and_apart()[1]
    assert moved > together > 0


def test_benign_scores_run_no_higher_when_peers_are_missing():
    data_set, _ = training()
    learner = Learner(LearnerOptions(updates=100))
    learner.fit(data_set)

    def tail(heard, hosts=(0, 1, 2)):
        scores = [
            score_peer_group(learner, "abc", e.windows[rows], heard, learner.start("abc"))[
                (e.label[rows] == 0) & np.isin(range(3), hosts)[:, None]
            ]
            for e in data_set.train()
            for rows in e.peer_groups()
        ]
        return np.quantile(np.concatenate(scores), 0.99)

    alone, whole = np.eye(3, dtype=bool)[:, None].repeat(120, axis=1), np.ones((3, 120, 3), bool)
    assert tail(alone) <= tail(whole) + 1e-3
    assert tail(alone | (np.arange(3) > 0), hosts=[1, 2]) <= tail(whole) + 0.25


def test_compiled_tallies_match_the_hidden_markov_model_and_its_gradient():
    evidence, carried = (3 * torch.randn(2, 9, 3, dtype=torch.float64)).requires_grad_(), torch.rand(2, 3).double()
    odds_by_kind, after = RunningOdds.apply(evidence, carried)
    for step in range(9):
        tally = carried + evidence[:, step]
        assert torch.allclose(odds_by_kind[:, step], tally)
        carried = torch.nn.functional.softplus(tally) - torch.nn.functional.softplus(tally - 8)
    assert torch.allclose(after, carried)
    assert torch.autograd.gradcheck(lambda e: RunningOdds.apply(e, torch.zeros(2, 3).double())[0], evidence)
