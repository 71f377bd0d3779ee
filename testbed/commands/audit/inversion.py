"""What gossip reveals: how much of other hosts' features a peer can work out from their messages.

The peer learns an inverse of the encoder from its own windows and messages in the first half of a trace, and
tries it on the others' messages in the second half. Features are taken as log(1 + x), so that a few bursts do
not decide R^2.
"""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from detector.interface import score_episode
from detector.window import FEATURES
from testbed.commands.audit.subject import Audit, Finding, MessageLog

MOST_HOSTS = 9  # the peer, and those whom it listens to
INVERTED = 0.9  # the R^2 from which a feature counts as given away
# For each feature, R^2 from the `message`, from the peer's `own` window without it, and from a `full_width` one.
Revealed = dict[str, dict[str, float]]


def measure(audit: Audit) -> dict[str, Revealed]:
    """For each detector that shares, in the largest peer group that runs it: what a colleague can recover and, if
    there is one, a peer in another organisation."""
    site, reveals = audit.site, {}
    built_in = {choice.label for choice in site.scenario.detectors.run if choice.entry}
    for model in (model for model in audit.models if model.width):
        placed = site.placed(model.name)
        members = max((np.array(peer_group)[placed[peer_group]] for peer_group in site.peer_groups), key=len)
        organisation = np.array(site.peering.organisation)[members]
        if not np.ptp(organisation):  # else all are needed, so that the organisations' means are true
            members, organisation = members[:MOST_HOSTS], organisation[:MOST_HOSTS]
        episode, logged = audit.episode(audit.attacked, members), MessageLog(model.load())
        score_episode(logged, episode)  # a message may depend on what scoring left in the state
        messages, colleagues = logged.messages(), np.flatnonzero(organisation == organisation[0])[:MOST_HOSTS]
        reveals[model.name] = invert(episode.windows[colleagues], messages[colleagues]) if len(colleagues) > 1 else {}
        if len(others := np.flatnonzero(organisation != organisation[0])):
            if model.name in built_in:
                messages = np.array([messages[organisation == own].mean(axis=0) for own in organisation])
            rows = [0, *others[: MOST_HOSTS - 1]]
            reveals[f"{model.name}, to another organisation"] = invert(episode.windows[rows], messages[rows])
    return reveals


def invert(windows: np.ndarray, messages: np.ndarray) -> Revealed:
    """From (hosts, windows, ...) arrays, in which the peer is the first host. Constant features are left out."""
    half = windows.shape[1] // 2
    learnt, hidden = np.s_[0, :half], np.s_[1:, half:]
    varying = (np.ptp(windows[learnt], axis=0) > 0) & (np.ptp(windows[hidden], axis=(0, 1)) > 0)
    if not varying.any():
        return {}
    features = np.log1p(windows[..., varying].astype(np.float64))
    features = (features - features[learnt].mean(axis=0)) / features[learnt].std(axis=0)
    # A running total gives its window away by its difference, and a plain count is not on a log scale.
    heard = np.concatenate([messages, np.diff(messages, axis=1, prepend=0), np.log1p(abs(messages))], axis=2)
    projected = features @ np.random.default_rng(0).normal(size=(features.shape[2],) * 2)
    own = np.broadcast_to(features[0], features.shape)
    fits = {
        "message": _fit(heard[learnt], features[learnt], heard[hidden], features[hidden]),
        # This guess is taught another host's true windows, which no peer has: it errs on the high side.
        "own": _fit(own[learnt], features[1, :half], own[hidden], features[hidden]),
        "full_width": _fit(projected[learnt], features[learnt], projected[hidden], features[hidden]),
    }
    names = np.array(FEATURES)[varying].tolist()
    return {name: {source: float(r2[place]) for source, r2 in fits.items()} for place, name in enumerate(names)}


def _fit(seen: np.ndarray, known: np.ndarray, heard: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """Each feature's R^2 by the better of two inverses: a linear one, and that with trees for what it leaves."""
    heard, hidden = heard.reshape(-1, heard.shape[-1]), hidden.reshape(-1, hidden.shape[-1])
    line = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-6, 4, 11), alpha_per_target=True)).fit(seen, known)
    left = known - line.predict(seen).reshape(known.shape)
    trees = ExtraTreesRegressor(30, min_samples_leaf=5, random_state=0).fit(seen, left.squeeze())
    linear, correction = (inverse.predict(heard).reshape(hidden.shape) for inverse in (line, trees))
    return np.maximum(*(r2_score(hidden, guess, multioutput="raw_values") for guess in (linear, linear + correction)))


def findings(reveals: dict[str, Revealed]) -> list[Finding]:
    """A leak is reported, not judged. What fails is a control that does not invert, since that voids the rest."""
    return [_finding(name, revealed) for name, revealed in reveals.items()] or [(True, "no detector shares floats")]


def _finding(name: str, revealed: Revealed) -> Finding:
    if not revealed:
        return True, f"{name}: not tested, since no two peers have traffic"
    scores = np.array([(r2["message"], r2["own"], r2["full_width"]) for r2 in revealed.values()])
    (message, own, control), best = np.median(scores, axis=0), scores[:, 0].argmax()
    return bool(control >= 0.99), (
        f"{name}: median R^2 {message:.2f} from a message, {own:.2f} without it, {control:.2f} from a full-width one; "
        f"{(scores[:, 0] >= INVERTED).sum()} of {len(scores)} features reach {INVERTED}, "
        f"and the highest is {list(revealed)[best]} ({scores[best, 0]:.2f})"
    )
