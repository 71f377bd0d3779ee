"""Nasir (2023): a per-flow classifier on UNSW-NB15, trained centrally, federated, and with privacy.

`arms` trains each variant, `study` makes tables of their scores, and `output` writes and shows those.
"""

from testbed.commands.reproduce.federated.output import show
from testbed.commands.reproduce.federated.study import reproduce

__all__ = ["reproduce", "show"]
