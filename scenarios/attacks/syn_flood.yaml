# Handshakes that are never finished, about three times as often as honest ones fail.
extends: shop.yaml

attacks:
  syn_flood: {kind: syn_flood, from: bot, to: store, rate: 0.5/s, at: 1m, for: 1m, every: 4m}
