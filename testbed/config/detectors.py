"""The `detectors` section of a scenario."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from detector.settings import Choice
from notation import Name, Names, PerSecond, Seconds, Settings, Share, suggest
from traffic.settings import Stream


class Training(Settings):
    scenario: Path | None = None
    """Learn from variations of another scenario. Thresholds are still calibrated on this one."""
    attacks: dict[Name, Stream] | None = Field(None, max_length=200)
    """Learn from and calibrate on these in place of the scenario's `attacks`. A sweep over attacks fills it in."""
    per_cell: bool = False
    """A sweep over keys of `attacks` trains on each cell's own attacks. By default it tests one model on them all."""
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


def _threshold(value: object) -> object:
    if value != "calibrate" and type(value) not in (int, float):
        raise ValueError(f'"{value}" is no threshold; write a number, or `calibrate`')
    return value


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
    load: dict[str, Path] = {}
    """By a detector's name in `run`: the folder of a saved model, which then runs with no training."""
    thresholds: dict[str, Annotated[float | Literal["calibrate"], BeforeValidator(_threshold)]] = {}
    """By a detector's name: a number, which skips calibration. `calibrate` sets a loaded model's threshold anew."""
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
        return [oracle] if self.feedback == "oracle" else []

    @field_validator("run")
    @classmethod
    def _names_differ(cls, run: list[Choice]) -> list[Choice]:
        labels = [choice.label for choice in run]
        if repeated := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f'two detectors are called "{repeated}"; give one a `name`')
        return run

    @field_validator("load", "thresholds")
    @classmethod
    def _name_what_is_run(cls, by_name: dict[str, object], info: ValidationInfo) -> dict[str, object]:
        labels = [choice.label for choice in info.data.get("run", [])]  # none if they are invalid
        for name in by_name:
            if labels and name not in labels:
                raise ValueError(f'"{name}" is not in `detectors.run`; add it there, or {suggest(name, labels)}')
            if any(choice.outside and choice.label == name for choice in info.data.get("run", [])):
                raise ValueError(f'"{name}" has no model and no threshold; give its `rules`, with the counts filled in')
        return by_name

    @model_validator(mode="after")
    def _newcomers_can_learn(self) -> Self:
        if self.newcomers != "peers" and self.feedback == "none":
            raise ValueError(f"with `newcomers: {self.newcomers}` a new policy needs `feedback`: analyst or oracle")
        return self
