# What does one poisoned client in five cost, with the default trimmed mean and with plain FedAvg? On 102 attacks
# for each of three training seeds. Run it with --engine simulate.
extends: ../behind-nat.yaml
duration: 204m

detectors:
  hosts: [web1, web2, web3, web4, web5]
  run:
    - {use: federated, name: flip, faults: [{hosts: web1, mode: flip}]}
    - {use: federated, name: scale, faults: [{hosts: web1, mode: scale}]}
    - {use: federated, name: clean}
    - {use: federated, name: fedavg_flip, aggregator: fedavg, faults: [{hosts: web1, mode: flip}]}
    - {use: federated, name: fedavg_scale, aggregator: fedavg, faults: [{hosts: web1, mode: scale}]}
    - {use: federated, name: fedavg_clean, aggregator: fedavg}
    - cusum
  baseline: clean

sweep:
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
