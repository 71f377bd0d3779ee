# Short logins that end after a few exchanges, among honest ones.
extends: shop.yaml

attacks:
  brute_force: {kind: brute_force, from: bot, to: web, rate: 0.3/s, at: 1m, for: 1m, every: 4m}
