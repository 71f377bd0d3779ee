# A real web server's log, whose load triples: detectors learn from its first half and are scored on the second,
# with a thin flood added. Give the log with --data, and run it with --engine simulate.
topology:
  subnets:
    outside: {hosts: {client: 6, bot: 4}}
    shop: {hosts: {web: 1}}
  nat:
    gateway: {hides: outside}
  links:
    default: {delay: 1ms}
    outside: {delay: 15ms, jitter: 2ms}

traffic:
  recorded: {kind: replay, from: outside, to: web, train: 50%}

attacks:
  flood: {kind: http_flood, from: bot, to: web, rate: 0.5/s, at: 3m, for: 2m, every: 10m}

detectors:
  run: [ppo_dgi, novelty, cusum, autoencoder]
  false_alerts: 3/h

sweep:
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
