"""The `response` section of a scenario."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Discriminator, Field, Tag

from notation import PerSecond, Seconds, Settings

Action = Literal["allow", "close_idle", "limit_new", "block_source", "block_class"]
ACTIONS: tuple[str, ...] = get_args(Action)
ALWAYS = "always"
LEARNED = "ppo_dgi", "ppo"
# Names with a space, which no detector can have: of the learned policy's model, and of whoever steps an environment.
POLICY, CALLER = "the policy", "the caller"


class Means(Settings):
    """How actions are carried out."""

    where: Literal["host", "balancer", "router"] = "router"
    """Where a host's filter drops packets. Only one at the `balancer` or `router` relieves the subnet's uplink."""
    idle: Seconds = Field(1.0, ge=0.1, le=60)
    """`close_idle` resets, once in each window, the connections that have carried no data for this long."""
    limit: PerSecond = Field(5.0, ge=0.1, le=100_000)
    """`limit_new` lets each source open this many connections to a host's servers, in bursts of one second's worth."""


class Rule(Means):
    """An action that each host takes on its own alerts. `response` is one rule, a list of them, or a policy."""

    when: str
    """The name of a detector in `detectors.run`, or `always`."""
    action: Action
    """What to do."""
    reason: str = ""
    """Only if the alert's reason holds this text, such as `UDP`."""
    length: Seconds = Field(0.0, alias="for")
    """The action is then on for this long, and at least one window. It starts again if the alert is still on."""


class Policy(Means):
    """Each host chooses one action in each window."""

    policy: str
    """`ppo_dgi`; `ppo`, which has no gossip; or the name of your own detector, whose class has an `act` method."""
    steps: int = Field(40_000, ge=1, le=10_000_000)
    """Simulated windows that `ppo_dgi` or `ppo` is trained on."""

    @property
    def detector(self) -> str:
        """The name of the model that acts."""
        return POLICY if self.policy in LEARNED else self.policy


def _form(value: Any) -> str:
    if isinstance(value, list):
        return "[rules]"
    return "[policy]" if isinstance(value, Policy) or (isinstance(value, dict) and "policy" in value) else "[rule]"


Response = Annotated[
    Annotated[Rule, Tag("[rule]")]
    | Annotated[list[Rule], Field(max_length=60), Tag("[rules]")]
    | Annotated[Policy, Tag("[policy]")],
    Discriminator(_form),
]
