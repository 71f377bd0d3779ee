"""Responding to attacks: what a host can do, at whom it aims, and the rules and the policy that decide when."""
