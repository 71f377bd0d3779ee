# Whole requests for one small page, among customers who fetch pages of every size.
extends: shop.yaml

attacks:
  http_flood: {kind: http_flood, from: bot, to: store, rate: 4/s, at: 1m, for: 1m, every: 4m}
