"""Gossip as state machines with no clock or socket of their own, so that both engines drive the same ones."""
