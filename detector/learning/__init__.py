"""The learning detectors: `ppo_dgi` and its ablations."""
