# One model and one threshold against all eight attack families. Run it with --engine simulate.
extends: ../attacks/mixed.yaml
duration: 160m

detectors:
  run:
    [ppo_dgi, ppo_mean, ppo_untrained_gat, ppo_memoryless, lstm, ppo,
     cusum_pooled, cusum_balancer, cusum, autoencoder]
  baseline: cusum_pooled

sweep:
  seed: [101, 102, 103, 104]
  detectors.training.seed: [1, 2, 3]
