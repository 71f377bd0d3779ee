# One host is probed on low ports, slowly.
extends: shop.yaml

attacks:
  port_scan: {kind: port_scan, from: bot, to: web1, rate: 0.3/s, at: 1m, for: 1m, every: 4m}
