# Does the budget hold through a day on which the load changes tenfold? docs/findings/real-traffic.md has the command,
# which names the table of the rate.
extends: ../behind-nat.yaml
duration: 24h

traffic:
  browsing: {rate: 15/s, swing: 0%, profile: {begin: "1998-06-30 00:00:00"}}
  rush: null

attacks:
  quiet: {every: 1h}

detectors:
  run: [ppo_dgi, novelty_pooled, cusum_pooled]

sweep:
  seed: [101]
  detectors.training.seed: [1, 2, 3]
