"""The entries of `detectors.run`, the `gossip` section of a scenario, and the catalogue of built-in detectors.

A new detector is one class and one entry in CATALOGUE. Classes are named, not imported, so that reading a
scenario does not load torch.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from detector.federated.settings import FederatedOptions
from notation import Name, Names, Seconds, Settings, suggest

_LEAST_DEADLINE_S = 0.05


MOST_CELLS = 160  # counts of classes of flows in a message


class NoOptions(Settings):
    pass


class CusumOptions(Settings):
    """The defaults are those of `cusum`; `cusum_pooled` presets `pooled`."""

    pooled: bool = False
    """Sum the evidence of all peers."""
    vet: bool = False
    """As the learning detectors do. A sum over fewer peers can then exceed the false-alert budget."""


class NoveltyOptions(Settings):
    """The defaults are those of `novelty`; `novelty_pooled` presets `pooled`."""

    pooled: bool = False
    """Also watch the sum of all peers' counts."""
    vet: bool = True
    """As the learning detectors do."""


class LearnerOptions(Settings):
    """The defaults are those of `ppo_dgi`; the other names preset `graph`, `memory`, `novelty` or `ppo`."""

    graph: Literal["none", "mean", "gat", "untrained_gat"] = "gat"
    """How peers' messages are combined."""
    dgi: bool = True
    """Train the GAT by Deep Graph Infomax."""
    memory: bool = True
    """An LSTM and running odds; else a feed-forward layer of the same width."""
    ppo: bool = True
    """Learn from rewards as well as from the supervised loss."""
    novelty: bool = True
    """Also alert as `novelty` does, on a quarter of the false-alert budget, so as to catch untaught attacks."""
    hidden: int = Field(32, ge=4, le=512)
    """Width of the policy."""
    message: int = Field(8, ge=1, le=32)
    """Floats that the network shares in each window."""
    updates: int = Field(1500, ge=1, le=100_000)
    """Gradient steps, within 60 passes over the data."""
    policy: Literal["shared", "subnet", "host"] = "shared"
    """One policy for all, or one for each peer group or host, trained on from the shared one on its own windows."""
    online: bool = False
    """Each live host goes on training its GAT by DGI, and averages its weights with its peers'."""
    vet: bool = True
    """Set aside peers that stray from the median of them all, in case they lie."""

    @model_validator(mode="after")
    def _has_a_gat_to_train(self) -> Self:
        if self.online and self.graph != "gat":
            raise ValueError("`online` trains the GAT, and this detector has none; use ppo_dgi")
        return self


class SuricataOptions(Settings):
    rules: Path | None = None
    """A file of rules, in which each `{count}` is calibrated. By default a few rate rules."""


@dataclass(frozen=True)
class Entry:
    where: str  # module:Class
    options: type[Settings] = NoOptions
    preset: dict[str, Any] | None = None
    federated: bool = False  # the hosts train it together, over the network; the others are fitted in one process
    at_balancers: bool = False
    needs_labels: bool = True
    simple: bool = False  # a baseline to show beside learned results
    anomaly: bool = False  # it is meant to alert on whatever is unusual, a flash crowd too
    knows_hosts: bool = False  # by name, so it cannot learn from one copy of a subnet
    outside: bool = False  # a program of its own, whose alerts are scored when the run is over


_LEARNER = "detector.learning.deployable:DeployableLearner"
_CUSUM = Entry("detector.baselines.cusum:Cusum", CusumOptions, needs_labels=False, simple=True)
_NOVELTY = Entry("detector.classes.novelty:Novelty", NoveltyOptions, needs_labels=False)
CATALOGUE = {
    "ppo_dgi": Entry(_LEARNER, LearnerOptions),
    "ppo": Entry(_LEARNER, LearnerOptions, {"graph": "none"}),
    "ppo_mean": Entry(_LEARNER, LearnerOptions, {"graph": "mean"}),
    "ppo_untrained_gat": Entry(_LEARNER, LearnerOptions, {"graph": "untrained_gat"}),
    "ppo_memoryless": Entry(_LEARNER, LearnerOptions, {"memory": False, "novelty": False}),
    "lstm": Entry(_LEARNER, LearnerOptions, {"graph": "mean", "ppo": False}),
    "federated": Entry("detector.federated.detector:Federated", FederatedOptions, federated=True, knows_hosts=True),
    "novelty": _NOVELTY,
    "novelty_pooled": replace(_NOVELTY, preset={"pooled": True}),
    "cusum": _CUSUM,
    "cusum_pooled": replace(_CUSUM, preset={"pooled": True}),
    "cusum_balancer": replace(_CUSUM, at_balancers=True),
    "autoencoder": Entry("detector.baselines.autoencoder:Autoencoder", needs_labels=False, anomaly=True),
    "any_flow": Entry("detector.baselines.rules:AnyFlow", needs_labels=False, simple=True, knows_hosts=True),
    "suricata": Entry("detector.outside.alerts:Outside", SuricataOptions, needs_labels=False, outside=True),
    "always": Entry("detector.baselines.rules:Always", needs_labels=False, simple=True),
}


def is_federated(use: object) -> bool:
    return any(entry.federated for name, entry in CATALOGUE.items() if name == use)


class Choice(Settings):
    """One detector to run. Further keys are its options."""

    model_config = ConfigDict(extra="allow")

    use: str
    """A built-in name, or `FILE.py:Class`."""
    name: Name | None = None
    """Its name in the results. By default the built-in's or the class's."""
    hosts: Names | None = None
    """Where it runs, if not on `detectors.hosts`."""

    @field_validator("use")
    @classmethod
    def _is_known(cls, use: str) -> str:
        if use not in CATALOGUE and ".py:" not in use:
            raise ValueError(f'no detector "{use}"; {suggest(use, CATALOGUE)} (your own is written FILE.py:Class)')
        return use

    @property
    def label(self) -> str:
        return self.name or self.use.rpartition(":")[2]

    @property
    def entry(self) -> Entry | None:
        return CATALOGUE.get(self.use)

    @property
    def outside(self) -> bool:
        return bool(self.entry and self.entry.outside)

    def options(self) -> Any:
        extra = self.model_extra or {}
        return self.entry.options.model_validate((self.entry.preset or {}) | extra) if self.entry else extra

    @model_validator(mode="after")
    def _has_valid_options(self) -> Self:
        self.options()
        return self


_Graph = Annotated[
    Annotated[Literal["pool", "subnet", "learned", "all", "organisation"], Tag("[word]")]
    | Annotated[list[Names], Field(min_length=1), Tag("[lists]")],
    Discriminator(lambda graph: "[lists]" if isinstance(graph, list) else "[word]"),
]


class Gossip(Settings):
    fanout: int = Field(3, ge=1, le=16)
    """Peers sent to in each round."""
    deadline: Seconds = Field(1.0, ge=_LEAST_DEADLINE_S)
    """A host decides when every peer's message is in, or this long after the window's end. Keep it under a window.
    With a window under 3 s, the default is a third of the window, and at least 50 ms. Between far peers it
    grows to 8 times the longest path, and among many organisations too, within 90% of the window."""
    protocol: Literal["tree", "published"] = "tree"
    """`published` pushes to random peers for log2 N rounds, with no repair."""
    graph: _Graph = "pool"
    """Who is whose peer. `pool` is `subnet`, but for a balancer's backends in several subnets, which join up.
    Or `learned`; `all`, which is the default where there are `organisations`; `organisation`; or lists of hosts."""
    neighbours: int = Field(128, ge=2, le=256)
    """The most hosts that exchange messages with each other. More are dealt into samples."""

    def for_window(self, window: float) -> Self:
        """With a deadline that suits that window, unless one was given."""
        if "deadline" in self.model_fields_set:
            return self
        deadline = min(self.deadline, max(round(window / 3, 3), _LEAST_DEADLINE_S))
        suited = self.model_copy(update={"deadline": deadline})
        suited.model_fields_set.discard("deadline")  # long paths may yet lengthen it
        return suited
