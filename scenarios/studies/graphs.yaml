# Eight backends in four subnets, under each graph. Run it with --engine simulate.
extends: ../robustness/spread.yaml
duration: 204m

detectors:
  run: [ppo_dgi, cusum_pooled]

sweep:
  gossip.graph: [subnet, learned, pool]
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
