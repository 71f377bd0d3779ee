"""What a federation can be told. Defaults are those of Nasir (2023), where it gives any."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from notation import Names, Seconds, Settings, Share

Rule = Literal["fedavg", "fedadam", "fedadagrad", "median", "trimmed_mean"]
ROBUST = ("median", "trimmed_mean")


class Privacy(Settings):
    mechanism: Literal["dp_sgd", "laplace"] = "dp_sgd"
    """`dp_sgd` protects one record; `laplace`, the published one, all of a client's records at once."""
    epsilon: PositiveFloat = 1.0
    """The total over all rounds."""
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    """For `dp_sgd`. Keep it below one over a client's number of records; past 100,000, the default falls to do so."""
    gradient_clip: PositiveFloat = 2.0
    """For `dp_sgd`: the largest L2 norm of one record's gradient."""
    sample_rate: Annotated[Share, Field(ge=0.001)] = 0.5
    """For `dp_sgd`: each record's chance of being in a step. It replaces the batch size."""
    learning_rate: PositiveFloat = 1.0
    """For `dp_sgd`, which takes SGD steps in place of Adam's. With hidden layers, try 0.2."""
    update_clip: PositiveFloat = 50.0
    """For `laplace`: the largest L1 norm of one round's change to the weights."""

    @model_validator(mode="after")
    def _within_the_accountant(self) -> "Privacy":
        if self.mechanism == "dp_sgd" and not 0.05 <= self.epsilon <= 20:
            raise ValueError(f"dp_sgd cannot account for epsilon {self.epsilon:g}; choose from 0.05 to 20")
        return self


class Federation(Settings):
    rounds: PositiveInt = 20
    """Times that the clients' weights are combined."""
    local_epochs: PositiveInt = 5
    """A client's passes over its records in a round. That default is for `data`; on windows it is 1."""
    batch_size: PositiveInt = 64
    """Records in a step. That default is for `data`; on windows it is 256."""
    learning_rate: PositiveFloat = 0.01
    """Of the clients' Adam."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """Adam's beta1, and the momentum of DP-SGD."""
    hidden: tuple[PositiveInt, ...] | None = None
    """Widths of the hidden layers: by default 16 and 8, and none under DP-SGD."""
    aggregator: Rule = "trimmed_mean"
    """The default is `fedavg` if at least half of the clients meet no attack."""
    server_learning_rate: PositiveFloat = 0.1
    """For `fedadam` and `fedadagrad`."""
    trim: Annotated[Share, Field(lt=0.5)] = 0.2
    """For `trimmed_mean`: the share of clients, rounded up, dropped from each end of each weight."""
    partition: Literal["iid", "dirichlet", "by_host"] = "iid"
    """How `data` is dealt to the clients. Windows are always split by host."""
    clients: PositiveInt = 5
    """Only in the published study. In a scenario, the detector's `hosts` are the clients."""
    alpha: float = Field(0.5, ge=0.01)
    """For `dirichlet`: the smaller, the more the clients' label mixes differ."""
    privacy: Privacy | None = None
    """Differential privacy. Off by default."""

    @property
    def dp_sgd(self) -> Privacy | None:
        return self.privacy if self.privacy and self.privacy.mechanism == "dp_sgd" else None

    @property
    def layers(self) -> tuple[int, ...]:
        if self.hidden is not None:
            return self.hidden
        # At small epsilon, hidden layers take in more noise than they add in fit.
        return () if self.dp_sgd else (16, 8)


Mode = Literal["late", "dead", "zero", "nan", "infinite", "flip", "scale"]


class ClientFault(Settings):
    """Under the `faults` of a federated detector, not those of the scenario."""

    hosts: Names
    """The clients that it befalls."""
    mode: Mode
    """`late` answers after the deadline, and `dead` ends for good. `flip` learns from inverted labels, and `scale`
    multiplies its change to the weights by -10. The others send that value as every weight."""
    rounds: list[PositiveInt] | None = Field(None, min_length=1)
    """When, counting from 1. By default in every round."""


class FederatedOptions(Federation):
    """A federation in a scenario, whose clients are the hosts that run the detector."""

    server: str | None = None
    """The aggregator's host. By default the first that all clients can reach, and no client if possible."""
    deadline: Seconds = Field(60.0, ge=0.05, le=3600)
    """A round ends when every connected client has answered, or after this long."""
    faults: list[ClientFault] = []
    """What goes wrong with clients."""
    data: Names | None = None
    """The UNSW-NB15 training partition, and optionally the test one, to learn from in place of windows."""

    @model_validator(mode="before")
    @classmethod
    def _lighter_on_windows(cls, given: Any) -> Any:
        """A host has up to 32,000 windows, on which the published schedule would take 20 times the steps."""
        if isinstance(given, dict) and not given.get("data"):
            return {"local_epochs": 1, "batch_size": 256} | given
        return given

    @model_validator(mode="after")
    def _fits_the_hosts(self) -> "FederatedOptions":
        given = self.model_fields_set
        if "clients" in given:
            raise ValueError("every host that runs this detector is a client; replace `clients` with `hosts`")
        if "partition" in given and (self.partition == "by_host") == bool(self.data):
            raise ValueError("windows are always split `by_host`, and `data` never is; remove `partition`")
        if self.data and len(self.data) > 2:
            raise ValueError(f"`data` takes the training and the test partition, not {len(self.data)} files")
        if (last := max((n for fault in self.faults for n in fault.rounds or ()), default=0)) > self.rounds:
            raise ValueError(f"a fault is set for round {last} of {self.rounds}; choose an earlier round")
        return self
