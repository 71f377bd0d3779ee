# The same attack aimed at one backend, where pooling dilutes it: with detectors that learnt that attack, and
# with the very ones of collaboration.yaml.
extends: collaboration.yaml

attacks:
  quiet: {to: web1}

detectors:
  run: [ppo_dgi, ppo, cusum_pooled, cusum_balancer, cusum]
  baseline: cusum

sweep:
  detectors.training.scenario: [null, ../behind-nat.yaml]
