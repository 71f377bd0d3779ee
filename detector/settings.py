"""The `detectors` and `gossip` sections of a scenario, and the catalogue of built-in detectors.

A new detector is one class and one entry in CATALOGUE. Classes are named, not imported, so that reading a
scenario does not load torch.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from detector.federated.settings import FederatedOptions
from notation import Name, Names, PerSecond, Seconds, Settings, Share, suggest

_LEAST_DEADLINE_S = 0.05


class NoOptions(Settings):
    pass


class CusumOptions(Settings):
    """The defaults are those of `cusum`; `cusum_pooled` presets `pooled`."""

    pooled: bool = False
    """Sum the evidence of all peers."""
    vet: bool = False
    """As the learning detectors do. A sum over fewer peers can then exceed the false-alert budget."""


class LearnerOptions(Settings):
    """The defaults are those of `ppo_dgi`; the other names preset `graph`, `memory` or `ppo`."""

    graph: Literal["none", "mean", "gat", "untrained_gat"] = "gat"
    """How peers' messages are combined."""
    dgi: bool = True
    """Train the GAT by Deep Graph Infomax."""
    memory: bool = True
    """An LSTM and tallies; else a feed-forward layer of the same width."""
    ppo: bool = True
    """Learn from rewards as well as from the supervised loss."""
    hidden: int = Field(32, ge=4, le=512)
    """Width of the policy."""
    message: int = Field(8, ge=1, le=32)
    """Floats shared in each window."""
    updates: int = Field(1500, ge=1, le=100_000)
    """Gradient steps, within 60 passes over the data."""
    policy: Literal["shared", "subnet", "host"] = "shared"
    """One policy for all, or one for each circle or host, trained on from the shared one on its own windows."""
    online: bool = False
    """Each live host goes on training its GAT by DGI, and averages its weights with its peers'."""
    vet: bool = True
    """Set aside peers that stray from the median of them all, in case they lie."""

    @model_validator(mode="after")
    def _has_a_gat_to_train(self) -> Self:
        if self.online and self.graph != "gat":
            raise ValueError("`online` trains the GAT, and this detector has none; use ppo_dgi")
        return self


@dataclass(frozen=True)
class Entry:
    where: str  # module:Class
    options: type[Settings] = NoOptions
    preset: dict[str, Any] | None = None
    at_balancers: bool = False
    needs_labels: bool = True
    simple: bool = False  # a baseline to show beside learned results
    anomaly: bool = False  # it is meant to alert on whatever is unusual, a flash crowd too
    knows_hosts: bool = False  # by name, so it cannot learn from one copy of a subnet


_LEARNER = "detector.learner:Learner"
_CUSUM = Entry("detector.cusum:Cusum", CusumOptions, needs_labels=False, simple=True)
CATALOGUE = {
    "ppo_dgi": Entry(_LEARNER, LearnerOptions),
    "ppo": Entry(_LEARNER, LearnerOptions, {"graph": "none"}),
    "ppo_mean": Entry(_LEARNER, LearnerOptions, {"graph": "mean"}),
    "ppo_untrained_gat": Entry(_LEARNER, LearnerOptions, {"graph": "untrained_gat"}),
    "ppo_memoryless": Entry(_LEARNER, LearnerOptions, {"memory": False}),
    "lstm": Entry(_LEARNER, LearnerOptions, {"graph": "mean", "ppo": False}),
    "federated": Entry("detector.federated.detector:Federated", FederatedOptions, knows_hosts=True),
    "cusum": _CUSUM,
    "cusum_pooled": replace(_CUSUM, preset={"pooled": True}),
    "cusum_balancer": replace(_CUSUM, at_balancers=True),
    "autoencoder": Entry("detector.autoencoder:Autoencoder", needs_labels=False, anomaly=True),
    "any_flow": Entry("detector.rules:AnyFlow", needs_labels=False, simple=True, knows_hosts=True),
    "always": Entry("detector.rules:Always", needs_labels=False, simple=True),
}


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

    def options(self) -> Any:
        extra = self.model_extra or {}
        return self.entry.options.model_validate((self.entry.preset or {}) | extra) if self.entry else extra

    @model_validator(mode="after")
    def _has_valid_options(self) -> Self:
        self.options()
        return self


class Training(Settings):
    scenario: Path | None = None
    """Learn from variations of another scenario. Thresholds are still calibrated on this one."""
    seed: int = Field(0, ge=0)
    """Seeds the training data and the models."""


class Analyst(Settings):
    delay: Seconds = Field(120.0, le=86400)
    """From an alert to its verdict."""
    answers: Share = 70 * 0.01  # to the last bit as "70%" reads
    """The share of alerts that get one."""
    wrong: Share = 0.1
    """The share of verdicts that are wrong."""


def _choices(value: object) -> object:
    listed = [value] if isinstance(value, str | dict) else value
    return [{"use": item} if isinstance(item, str) else item for item in listed] if isinstance(listed, list) else value


class Detectors(Settings):
    run: Annotated[list[Choice], BeforeValidator(_choices, json_schema_input_type=list[str | Choice])] = Field(
        ["ppo_dgi"], min_length=1, max_length=32, validate_default=True
    )
    """Detectors that all see the same packets."""
    hosts: Names | None = None
    """Monitored hosts or balancers. By default all hosts that traffic is sent to."""
    window: Seconds = Field(3.0, ge=0.1, le=3600)
    """Each host decides once for each window."""
    false_alerts: PerSecond = Field(1 / 3600, gt=0)
    """The site-wide budget to which every threshold is calibrated."""
    training: Training = Field(default_factory=Training)
    """What the detectors learn from."""
    feedback: Literal["none", "analyst", "oracle"] = "none"
    """The verdicts from which each host goes on training its policy. An `oracle` labels every window."""
    analyst: Analyst = Field(default_factory=Analyst)
    """How good the analyst is."""
    newcomers: Literal["peers", "cold", "explore"] = "peers"
    """A host that joins takes its peers' policy; or begins a new one, with `explore` alerting at random too."""
    baseline: str | None = None
    """The detector that a sweep compares the others with. By default the last one listed."""

    def caveats(self) -> list[str]:
        oracle = "Not deployable: with `feedback: oracle`, the learning detectors are told every window's true label."
        return [oracle] * (self.feedback == "oracle")

    @field_validator("run")
    @classmethod
    def _names_differ(cls, run: list[Choice]) -> list[Choice]:
        labels = [choice.label for choice in run]
        if repeated := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f'two detectors are called "{repeated}"; give one a `name`')
        return run

    @model_validator(mode="after")
    def _newcomers_can_learn(self) -> Self:
        if self.newcomers != "peers" and self.feedback == "none":
            raise ValueError(f"with `newcomers: {self.newcomers}` a new policy needs `feedback`: analyst or oracle")
        return self


class Gossip(Settings):
    fanout: int = Field(3, ge=1, le=16)
    """Peers sent to in each round."""
    deadline: Seconds = Field(1.0, ge=_LEAST_DEADLINE_S)
    """A host decides when every peer's message is in, or this long after the window's end. Keep it under a window.
    With a window under 3 s, the default is a third of the window, and at least 50 ms."""
    protocol: Literal["tree", "published"] = "tree"
    """`published` pushes to random peers for log2 N rounds, with no repair."""
    graph: Literal["pool", "subnet", "learned"] = "pool"
    """Who is whose peer. `pool` is `subnet`, but for a balancer's backends in several subnets, which join up."""
    neighbours: int = Field(128, ge=2, le=256)
    """The most hosts that exchange messages with each other. More are dealt into samples."""

    def for_window(self, window: float) -> Self:
        """With a deadline that suits that window, unless one was given."""
        if "deadline" in self.model_fields_set:
            return self
        return self.model_copy(update={"deadline": min(self.deadline, max(round(window / 3, 3), _LEAST_DEADLINE_S))})
