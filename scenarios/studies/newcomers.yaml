# A backend joins for three minutes in every five: 123 joins for each training seed. Run it with --engine simulate.
extends: ../robustness/newcomer.yaml
duration: 204m

faults:
  - {at: 1m, for: 3m, every: 5m, join: web8}

sweep:
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
