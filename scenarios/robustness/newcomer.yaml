# The eighth backend of behind-nat.yaml joins late.
extends: ../behind-nat.yaml
duration: 4m

faults:
  - {at: 1m, join: web8}

detectors:
  run: [ppo_dgi, cusum_pooled, ppo]
