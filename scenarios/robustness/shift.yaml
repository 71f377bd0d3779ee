# A new app starts to abandon as many connections as the attack of behind-nat.yaml does, and never stops.
# Training knows nothing of it.
extends: ../behind-nat.yaml
duration: 10m

traffic:
  app: {kind: http, from: client, to: store, rate: 4/s, abandon: 50%, at: 30s, unforeseen: true}

attacks:
  quiet: {at: 8m}

detectors:
  run: [ppo_dgi, cusum_pooled]
  feedback: analyst
