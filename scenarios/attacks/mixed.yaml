# All eight families take turns. The single-family scenarios learn from this one.
extends: shop.yaml
duration: 16m

attacks:
  syn_flood: {kind: syn_flood, from: bot, to: store, rate: 0.5/s, at: 30s, for: 45s, every: 16m}
  udp_flood: {kind: udp_flood, from: bot, to: store, rate: 0.2/s, at: 150s, for: 45s, every: 16m}
  http_flood: {kind: http_flood, from: bot, to: store, rate: 4/s, at: 270s, for: 45s, every: 16m}
  slow_connections: {kind: slow_connections, from: bot, to: store, rate: 0.2/s, at: 390s, for: 45s, every: 16m}
  abandoned_connections: {kind: abandoned_connections, from: bot, to: store, rate: 1.5/s, at: 510s, for: 45s, every: 16m}
  port_scan: {kind: port_scan, from: bot, to: web1, rate: 0.3/s, at: 630s, for: 45s, every: 16m}
  host_sweep: {kind: host_sweep, from: bot, to: web, rate: 0.3/s, at: 750s, for: 45s, every: 16m}
  brute_force: {kind: brute_force, from: bot, to: web, rate: 0.3/s, at: 870s, for: 45s, every: 16m}
