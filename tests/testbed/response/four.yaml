# Each of four hosts meets the attack that one action is for, so that one short run tries them all.
duration: 8s
topology:
  subnets:
    outside: {hosts: {client: 2, bot: 1}}
    shop: {hosts: {web: 4}}
  balancers:
    store: {backends: web}
  links:
    default: {delay: 1ms}
servers:
  site: {hosts: web, connections: 40, patience: 500ms}
kinds:
  small: {like: http, ends: closed, lasts: 10ms, response: 500B}
  held: {like: slow_connections, lasts: 20s, turn_rate: 0.1/s}
  datagrams: {like: udp_flood, turns: 1, request: 1200B}
traffic:
  browsing: {kind: small, from: client, to: store, rate: 20/s}
attacks:
  hold: {kind: held, from: bot, to: web1, rate: 15/s}
  rush: {kind: small, from: bot, to: web2, rate: 40/s}
  scrape: {kind: small, from: bot, to: web3, rate: 40/s}
  flood: {kind: datagrams, from: bot, to: web4, rate: 40/s, spoof: true}
detectors: {window: 1s, run: [always]}
gossip: {deadline: 400ms}
