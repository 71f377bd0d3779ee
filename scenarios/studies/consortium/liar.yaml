# One whole organisation lies from the start.
extends: together.yaml
name: consortium-liar
sweep:
  gossip.graph: null
  detectors.training.seed: null
  faults:
    - [{at: 0s, poison: es, mode: quiet}]
    - [{at: 0s, poison: es, mode: loud}]
    - [{at: 0s, poison: es, mode: loud, strength: 0.25}]
    - [{at: 0s, poison: es, mode: drift}]
