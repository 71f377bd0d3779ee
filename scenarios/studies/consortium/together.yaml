# Five organisations together, and each on its own: 100 attacks for each of three trainings.
extends: ../../consortium.yaml
name: consortium-together
duration: 10h
detectors:
  run: [ppo_dgi, cusum_pooled]
sweep:
  gossip.graph: [all, organisation]
  detectors.training.seed: [0, 1, 2]
