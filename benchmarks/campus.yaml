# The large input of `python -m benchmarks commands`: 100 detectors, four kinds of traffic, and lossy links.
name: campus
seed: 7
duration: 20m

topology:
  subnets:
    homes: {hosts: {client: 16, bot: 4}}
    labs: {hosts: {server: 20}, copies: 5}
  nat:
    provider: {hides: homes}
  links:
    default: {delay: 500us, rate: 1Gbit}
    homes: {delay: 8ms, jitter: 1ms, loss: 0.1%, rate: 200Mbit}

traffic:
  browsing: {kind: http, from: homes, to: server, rate_per_target: 1/s, swing: 20%}
  lookups: {kind: dns, from: homes, to: server, rate_per_target: 0.5/s}
  logins: {kind: ssh, from: client, to: server, rate_per_target: 0.01/s}
  backups: {kind: bulk, from: client, to: server, rate_per_target: 0.01/s}

attacks:
  guessing: {kind: brute_force, from: bot, to: server, rate_per_target: 0.2/s, at: 3s, for: 1m, every: 5m}

detectors:
  run: [ppo_dgi]
  false_alerts: 4/h
