# Five backends of behind-nat.yaml train one detector together, and web1 flips its labels.
# The other kind of poison: --set detectors.run.0.faults.0.mode=scale
extends: ../behind-nat.yaml
duration: 60s

attacks:
  quiet: {at: 15s, for: 40s}

detectors:
  hosts: [web1, web2, web3, web4, web5]
  run:
    - {use: federated, faults: [{hosts: web1, mode: flip}]}
    - cusum
