# The newcomers again, each beginning in one of three ways, with an oracle to learn from.
extends: newcomers.yaml

detectors:
  run: [ppo_dgi]
  feedback: oracle

sweep:
  detectors.newcomers: [peers, cold, explore]
  detectors.training.seed: [1]
