# No liars, and two of each kind, on the attacks of collaboration.yaml. Run it with --engine simulate.
extends: ../robustness/liars.yaml
duration: 204m

sweep:
  faults:
    - []
    - [{at: 0s, poison: [web7, web8], mode: quiet}]
    - [{at: 0s, poison: [web7, web8], mode: loud}]
    - [{at: 0s, poison: [web7, web8], mode: drift}]
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
