# Short bursts of datagrams that get no answer.
extends: shop.yaml

attacks:
  udp_flood: {kind: udp_flood, from: bot, to: store, rate: 0.2/s, at: 1m, for: 1m, every: 4m}
