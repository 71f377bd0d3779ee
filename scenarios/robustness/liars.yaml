# Two of the eight backends of behind-nat.yaml lie to their peers. `trusting` believes them.
extends: ../behind-nat.yaml
duration: 4m

faults:
  - {at: 0s, poison: [web7, web8], mode: loud}

detectors:
  run:
    - ppo_dgi
    - {use: ppo_dgi, name: trusting, vet: false}
    - cusum_pooled
    - {use: cusum_pooled, name: cusum_vetting, vet: true}
    - ppo
