# Connections that open and go silent, as one customer in ten does.
extends: shop.yaml

attacks:
  abandoned_connections: {kind: abandoned_connections, from: bot, to: store, rate: 1.5/s, at: 1m, for: 1m, every: 4m}
