# One port is probed on each host in turn.
extends: shop.yaml

attacks:
  host_sweep: {kind: host_sweep, from: bot, to: web, rate: 0.3/s, at: 1m, for: 1m, every: 4m}
