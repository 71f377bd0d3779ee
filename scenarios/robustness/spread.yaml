# The eight backends of behind-nat.yaml lie in four subnets, each beside two hosts that serve other traffic.
extends: ../behind-nat.yaml
duration: 10m

topology:
  subnets:
    shop: {cidr: null, hosts: {web: 2, wiki: 2}, copies: 4}

traffic:
  reading: {kind: http, from: client, to: wiki, rate: 20/s, abandon: 10%, swing: 25%}

detectors:
  hosts: [web, wiki, dns]
  run: [ppo_dgi, cusum_pooled, ppo]

gossip: {graph: learned}
