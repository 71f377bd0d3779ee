# All eight families again, against detectors that learnt only four of them.
extends: families.yaml

detectors:
  run: [ppo_dgi, cusum_pooled, cusum_balancer, autoencoder]

sweep:
  seed: [101, 102, 103]
  detectors.training.seed: [1]
  detectors.training.scenario: [../attacks/floods.yaml, ../attacks/probes.yaml]
