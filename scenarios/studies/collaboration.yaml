# Does collaboration catch the thin attack of behind-nat.yaml sooner? Twelve detectors, on 102 attacks for each
# of three training seeds. Run it with --engine simulate.
extends: ../behind-nat.yaml
duration: 204m

detectors:
  run:
    [ppo_dgi, ppo_mean, ppo_untrained_gat, ppo_memoryless, lstm, ppo,
     cusum_pooled, cusum_balancer, cusum, novelty_pooled, autoencoder, always]
  baseline: ppo

sweep:
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
