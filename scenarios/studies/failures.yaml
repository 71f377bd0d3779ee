# behind-nat.yaml with three of its eight detectors dead, and with its subnet split in two.
extends: collaboration.yaml

detectors:
  run: [ppo_dgi, ppo, cusum_balancer]

sweep:
  detectors.training.seed: [1]
  faults:
    - [{at: 1s, stop_detector: [web1, web2, web3]}]
    - [{at: 1s, partition: [[web1, web2, web3, web4], [web5, web6, web7, web8]]}]
