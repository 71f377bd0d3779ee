# Lies made to slip past the defence: small ones, strong ones in short bursts, and from three of the eight.
extends: liars.yaml

sweep:
  faults:
    - [{at: 0s, poison: [web7, web8], mode: quiet, strength: 0.3}]
    - [{at: 0s, poison: [web7, web8], mode: loud, strength: 0.1}]
    - [{at: 0s, for: 1m, every: 13m, poison: [web7, web8], mode: loud}]
    - [{at: 0s, poison: [web6, web7, web8], mode: loud}]
  detectors.training.seed: [1]
