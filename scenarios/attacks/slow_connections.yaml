# Connections that are held open by a trickle of tiny requests.
extends: shop.yaml

attacks:
  slow_connections: {kind: slow_connections, from: bot, to: store, rate: 0.2/s, at: 1m, for: 1m, every: 4m}
