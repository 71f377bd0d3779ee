# All eight families again, against detectors that learnt only four of them.
extends: families.yaml

detectors:
  run: [ppo_dgi, cusum_pooled]

sweep:
  detectors.training.scenario: [../attacks/floods.yaml, ../attacks/probes.yaml]
