name: dos
seed: 1
duration: 90s
warm_up: 0s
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
        web: 3
      cidr: 10.1.0.0/24
      copies: 1
    office:
      hosts:
        dns: 2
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
    rate: 2/s
    shape: steady
    pulse: 12s
    swing: 0%
    swing_period: 10m
    abandon: 0%
    unforeseen: false
  lookups:
    kind: dns
    from:
    - client
    - bot
    to:
    - dns
    rate: 1/s
    shape: steady
    pulse: 12s
    swing: 0%
    swing_period: 10m
    abandon: 0%
    unforeseen: false
attacks:
  flood:
    kind: syn_flood
    from:
    - bot
    to:
    - store
    rate: 10/s
    at: 12s
    for: 9s
    shape: steady
    pulse: 12s
    swing: 0%
    swing_period: 10m
    abandon: 0%
    unforeseen: false
detectors:
  run:
  - use: cusum_pooled
  - use: cusum
  - use: always
  hosts:
  - web
  - dns
  window: 3s
  false_alerts: 10/h
  training:
    seed: 0
  feedback: none
  analyst:
    delay: 2m
    answers: 70%
    wrong: 10%
  newcomers: peers
gossip:
  fanout: 3
  deadline: 0.5s
  protocol: tree
  graph: pool
  neighbours: 128
faults: []
sweep: {}
