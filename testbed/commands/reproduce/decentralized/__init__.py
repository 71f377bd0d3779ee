"""Constantinescu (2025): an agent for each destination of UNSW-NB15, alone, with a graph encoder, or shared.

`windows` reads the files, `arms` trains the published method, `comparison` the rest, `study` makes tables of
their scores, and `output` writes and shows those.
"""

from testbed.commands.reproduce.decentralized.output import show
from testbed.commands.reproduce.decentralized.study import reproduce

__all__ = ["reproduce", "show"]
