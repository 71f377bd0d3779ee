# Does an encoder that goes on training keep the false-alert budget of the frozen one?
extends: collaboration.yaml

detectors:
  run: [{use: ppo_dgi, name: online, online: true}, ppo_dgi]
  baseline: ppo_dgi

sweep:
  detectors.training.seed: [1]
