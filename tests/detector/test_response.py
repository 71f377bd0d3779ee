import numpy as np
import torch

from detector.interface import Peers
from detector.response.learning import train_policy
from detector.response.observations import LAST_ACTION, note_actions, observation
from detector.response.orders import HOST, ROUTER, Responder
from detector.response.policy import LearnedPolicy
from detector.response.settings import ACTIONS, Rule
from detector.response.suspects import SUSPECTS, Suspects
from detector.window import FEATURES
from traffic.flows import ACK, PACKET, PSH, TCP


def packets(*streams):
    """Each stream is a count, a source, a size and TCP's flags."""
    counts, *columns = zip(*streams, strict=True)
    rows = np.zeros(sum(counts), PACKET)
    rows["src"], rows["size"], rows["flags"] = (np.repeat(column, counts) for column in columns)
    rows["proto"], rows["dport"] = TCP, 80
    return rows


def test_the_suspect_is_the_most_unusual_and_not_the_busiest_nor_an_acknowledgement():
    suspects, usual = Suspects(np.zeros(1, int), 1), (100, 1, 400, PSH | ACK)
    for _ in range(10):
        suspects.read(packets(usual))
    [found] = suspects.read(packets(usual, (30, 2, 140, PSH | ACK), (500, 3, 52, ACK)))
    assert (found["source"], found["source_count"], found["source_usual"]) == (2, 30, 0)
    assert found[["proto", "port", "least", "most"]].item() == (TCP, 80, 104, 167)


def suspect(source, excess):
    row = np.zeros(1, SUSPECTS)[0]
    row["source"], row["source_excess"] = source, excess
    return row


def test_a_rule_lasts_its_time_and_keeps_to_the_strongest_suspect():
    rules = [Rule.model_validate({"when": "d", "action": "block_source", "for": "7s"})]
    rules.append(Rule(when="d", reason="held", action="close_idle"))
    responder, seen = Responder(0, rules, None, 3.0), [(7, 2), (8, 9), (9, 3), (9, 3), (9, 3), (9, 3)]
    cues = [{"d": "flood"}, {"d": "held open"}, {"other": "held"}, {}, {}, {"d": ""}]
    orders = [responder.order(n, 0.0, cues[n], suspect(*seen[n])) for n in range(6)]
    assert [own[["block_source", "source", "close_idle"]].tolist() for own in orders] == [
        [(ROUTER, 7, 0)], [(ROUTER, 8, HOST)], [(ROUTER, 8, 0)], [(0, 0, 0)], [], [(ROUTER, 9, 0)],
    ]  # fmt: skip


class Delayed:
    """Only the first host sees which action is right, and the reward for it comes one window late."""

    fresh = False

    def __init__(self, rng):
        self._rng, self._earned, self._last = rng, np.zeros(4), np.zeros(4, LAST_ACTION)
        self._look()

    def _look(self):
        self.right = self._rng.integers(1, 3)
        self.features = np.zeros((4, len(FEATURES)), np.float32)
        self.features[0, self.right * 10 : self.right * 10 + 10] = 50
        self.observed = observation(self.features, np.zeros(4, SUSPECTS), self._last)

    def step(self, actions):
        reward, self._earned = self._earned, (actions == self.right) - 1.0
        note_actions(self._last, actions)
        self._look()
        return reward


def test_the_policy_learns_from_late_rewards_what_only_a_peer_sees():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    policy = LearnedPolicy(train_policy(lambda: Delayed(rng), np.zeros(4, int), True, 6000, 0, lambda _: None))
    site, state, right = Delayed(rng), policy.start("abcd"), []
    for window in range(20):
        policy.see(window, [{"suspects": np.zeros(1, SUSPECTS)}] * 4, state)
        windows = site.features[:, None]
        policy.score(
            windows, Peers("abcd", np.arange(4), policy.share(windows, state), np.ones((4, 1, 4), bool)), state
        )
        right += [action == ACTIONS[site.right] for action in policy.act(windows, state)[1:]]
        site.step(state["last"]["action"])
    assert np.mean(right) > 0.9
