# One model and one threshold against all eight attack families. Run it with --engine simulate.
extends: ../attacks/mixed.yaml
duration: 160m

detectors:
  run:
    [ppo_dgi, ppo, cusum_pooled, cusum_balancer, cusum, novelty_pooled, novelty, autoencoder]
  baseline: cusum_pooled

sweep:
  seed: [101, 102, 103, 104]
  detectors.training.seed: [1, 2, 3]
