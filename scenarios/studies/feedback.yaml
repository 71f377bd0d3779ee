# The third to the sixth hour after benign traffic has shifted. Run it with --engine simulate.
extends: ../robustness/shift.yaml
duration: 324m
warm_up: 2h

attacks:
  quiet: {at: 2m}

sweep:
  detectors.feedback: [none, analyst, oracle]
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
