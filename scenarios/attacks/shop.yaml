# The site on which each attack family is tried: a shop behind a balancer, with four kinds of honest traffic
# and a rush every ten minutes.
duration: 3m

topology:
  subnets:
    outside: {hosts: {client: 6, bot: 4}}
    shop: {hosts: {web: 8}}
  nat:
    gateway: {hides: outside}
  balancers:
    store: {backends: web}
  links:
    default: {delay: 1ms, rate: 100Mbit}
    outside: {delay: 15ms, jitter: 2ms}

traffic:
  browsing: {kind: http, from: outside, to: store, rate: 16/s, abandon: 10%, swing: 25%}
  lookups: {kind: dns, from: outside, to: web, rate: 4/s}
  logins: {kind: ssh, from: outside, to: web, rate: 0.3/s}
  downloads: {kind: bulk, from: outside, to: web, rate: 0.1/s}
  rush: {kind: http, from: client, to: store, rate: 24/s, abandon: 10%, at: 5m, for: 45s, every: 10m}

detectors:
  run: [ppo_dgi, cusum, cusum_pooled]
  training: {scenario: mixed.yaml}
