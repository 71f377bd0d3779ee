# Tiny models of format 1, which every release must load. scores.json holds what they scored when they were written.
duration: 6s
topology:
  subnets:
    outside: {hosts: {client: 2}}
    inside: {hosts: {web: 3}}
traffic:
  browsing: {kind: http, from: client, to: web, rate: 6/s}
attacks:
  flood: {kind: syn_flood, from: client, to: web, rate: 6/s, at: 2s, for: 3s}
detectors:
  window: 1s
  false_alerts: 60/h
  run:
    - {use: ppo_dgi, hidden: 4, message: 2, updates: 20, policy: subnet}
    - {use: ppo_memoryless, graph: mean, hidden: 4, message: 2, updates: 20}
    - {use: cusum_pooled, vet: true}
    - {use: federated, hidden: [2], server: client1, rounds: 1}
    - novelty_pooled
    - autoencoder
    - any_flow
    - always
    - Mean/detector.py:Mean
  load:
    ppo_dgi: ppo_dgi
    ppo_memoryless: ppo_memoryless
    cusum_pooled: cusum_pooled
    federated: federated
    novelty_pooled: novelty_pooled
    autoencoder: autoencoder
    any_flow: any_flow
    always: always
    Mean: Mean
