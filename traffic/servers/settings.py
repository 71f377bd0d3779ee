"""The entries of a scenario's `servers` section, and those of `kind: program`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from notation import Names, Seconds, Settings
from traffic.kinds import WEB_PORT
from traffic.settings import require_rest


def _splits(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; quote it as you would in a shell") from None
    if not words or "\0" in command:
        raise ValueError("this is no command; write a program and its arguments, as in `python3 app.py`")
    return command


Command = Annotated[str, AfterValidator(_splits)]


def fill(command: str, **values: object) -> list[str]:
    """The command's words, with each `{name}` replaced. A value never becomes more than its own word."""
    words = shlex.split(command)
    for name, value in values.items():
        words = [word.replace(f"{{{name}}}", str(value)) for word in words]
    return words


class Server(Settings):
    """A real web server on each of some hosts."""

    hosts: Names
    """Where it runs."""
    port: int = Field(WEB_PORT, ge=1, le=60999)
    """Generated TCP flows to this port are real connections."""
    connections: int = Field(512, ge=1, le=60_000)
    """How many nginx holds at once, on each host. The model takes your own server to hold as many."""
    patience: Seconds = Field(5.0, ge=0.1, le=60)
    """A client gives up unless it has the whole answer within this time."""
    run: Command | None = None
    """Your own server, in place of nginx. No shell reads it. `{host}`, `{address}` and `{port}` are filled in."""
    folder: Path = Path()
    """Where `run` is run. By default beside the scenario's file."""


class Program(Settings):
    """A command, under `traffic` or `attacks`. Only emulation runs it."""

    kind: Literal["program"]
    """`program` makes this entry a command."""
    source: Names = Field(alias="from")
    """It runs on each of these hosts."""
    to: Names | None = None
    """It runs once for each of these hosts or balancers. An attack labels them."""
    run: Command
    """No shell reads it. `{to}` is the target's address, and `{host}` and `{address}` are the host's own."""
    folder: Path = Path()
    """Where it is run. By default beside the scenario's file."""
    at: Seconds | None = None
    """When it starts. Each scheduled start comes up to 3 s late, at random."""
    length: Seconds | None = Field(None, alias="for", gt=0)
    """It is stopped after this long. At the end by default."""
    every: Seconds | None = Field(None, ge=1)
    """From one start to the next. It needs `for`."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if "{to}" in self.run and not self.to:
            raise ValueError("`run` has {to}, and there is no target; add `to`")
        require_rest(self.every, self.length)
        return self
