name: small
seed: 1
duration: 5s
slowdown: 1.0
topology:
  subnets:
    outside:
      hosts:
        client: 6
        bot: 4
      cidr: 198.51.100.0/24
      copies: 1
    shop:
      hosts:
        web: 2
      cidr: 10.1.0.0/24
      copies: 1
    office:
      hosts:
        dns: 1
        app: 2
      cidr: 10.2.0.0/24
      copies: 1
  nat:
    gateway:
      hides:
      - outside
  balancers:
    store:
      backends:
      - web
      - app
      port: 80
      policy: random
  links:
    default:
      delay: 1ms
      rate: 100mbit
    outside:
      delay: 15ms
      jitter: 2ms
traffic:
  browsing:
    kind: http
    from:
    - client
    - bot
    to:
    - store
    rate: 12/s
    shape: steady
    pulse: 12s
    swing: 0%
    swing_period: 10m
    abandon: 0%
  lookups:
    kind: dns
    from:
    - client
    - bot
    to:
    - dns
    rate: 5/s
    shape: steady
    pulse: 12s
    swing: 0%
    swing_period: 10m
    abandon: 0%
attacks:
  flood:
    kind: syn_flood
    from:
    - bot
    to:
    - store
    rate: 60/s
    at: 1s
    for: 4s
    shape: steady
    pulse: 12s
    swing: 0%
    swing_period: 10m
    abandon: 0%
detectors:
  run:
  - use: cusum_pooled
  hosts:
  - web
  - app
  - dns
  window: 1s
  false_alerts: 10/h
  training:
    seed: 0
gossip:
  fanout: 3
  deadline: 0.4s
  protocol: tree
faults: []
sweep: {}
