# The built-in kinds of flow, written as under a scenario's `kinds`. docs/traffic.md explains the keys.
benign:
  http:
    proto: tcp
    port: 80
    ends: &ordinary {closed: 96%, reset: 3%, half_open: 1%}
    lasts: {median: 0.3s, sigma: 1.0, most: 30s}
    request: {median: 400B, sigma: 0.4, most: 1460B}
    response: {median: 5300B, sigma: 1.3, most: 5MB}
  dns:
    proto: udp
    port: 53
    lasts: {median: 5ms, sigma: 1.0, most: 0.5s}
    request: [28B, 60B]
    response: {median: 110B, sigma: 0.5, most: 1200B}
  ssh:
    proto: tcp
    port: 22
    ends: *ordinary
    lasts: {median: 15s, sigma: 1.2, most: 30m}
    turns: [8, 15]
    turn_rate: 2/s
    request: [36B, 100B]
    response: {median: 150B, sigma: 0.8, most: 1460B}
  bulk:
    like: http
    port: 443
    lasts: {median: 2s, sigma: 0.8, most: 2m}
    response: {median: 300kB, sigma: 1.2, most: 100MB}
  ping: {proto: icmp, turns: 4, lasts: 3s, request: 56B}

# A scenario that has no attacks learns from these.
attacks:
  syn_flood: {proto: tcp, port: 80, ends: half_open}
  udp_flood: {proto: udp, port: 53, lasts: [0.05s, 1s], turns: [1, 15], request: [28B, 1460B]}
  http_flood:
    like: http
    lasts: {median: 0.1s, sigma: 0.5, most: 5s}
    response: {median: 1500B, sigma: 0.3, most: 5kB}
  slow_connections: {proto: tcp, port: 80, ends: open, lasts: [20s, 50s], turn_rate: 0.2/s, request: [8B, 40B]}
  abandoned_connections: {proto: tcp, port: 80, ends: open}
  port_scan: {proto: tcp, port: random, ends: {refused: 97%, half_open: 3%}}
  host_sweep: {proto: tcp, port: 22, ends: {refused: 50%, half_open: 50%}, in_order: true}
  brute_force:
    like: ssh
    lasts: [1s, 4s]
    turns: [9, 13]
    turn_rate: 0/s
    response: {median: 120B, sigma: 0.3, most: 1460B}
  ping_flood: {proto: icmp, turns: [5, 20], lasts: [0.05s, 1s], request: [56B, 1472B]}
  amplification: {like: dns, response: {median: 3kB, sigma: 0.3, most: 4096B}}

# Packets in a flow, in round numbers. They decide how much traffic detectors learn from, so a change alters results.
# For a kind that is not listed, they are counted on a sample.
packets:
  http: 20
  dns: 2
  ssh: 150
  bulk: 620
  syn_flood: 2
  udp_flood: 8
  http_flood: 9
  slow_connections: 20
  abandoned_connections: 3
  port_scan: 2
  host_sweep: 2
  brute_force: 28
