# The flood of dos.yaml, while detectors die, a host stops, a link turns bad and the subnet splits.
extends: dos.yaml
name: faults
duration: 90s

attacks:
  flood: {at: 13s, for: 12s, every: 54s}

faults:
  - {at: 10s, for: 18s, stop_detector: [web1, web2]}
  - {at: 37s, for: 9s, stop_host: web3}
  - {at: 52s, for: 6s, link: web4, delay: 40ms, loss: 20%}
  - {at: 64s, for: 18s, partition: [[web1, web2, web3], [web4, web5, web6]]}

detectors:
  training: {scenario: dos.yaml}
