# Four attacks on a shop take turns, and no one action is always right. Two come from behind the customers' NAT.
name: defend
duration: 240s

topology:
  subnets:
    carrier: {hosts: {phone: 4, bot: 2}}
    internet: {hosts: {client: 4, scraper: 1, zombie: 1}}
    shop: {hosts: {web: 4}}
  nat:
    gateway: {hides: carrier}
  balancers:
    store: {backends: web}
  links:
    default: {delay: 1ms, rate: 100Mbit}
    carrier: {delay: 15ms, jitter: 2ms}
    internet: {delay: 10ms}
    shop: {rate: 6Mbit}

servers:
  site: {hosts: web, connections: 96}

kinds:
  slow_request: {like: http, turns: 3, request: [40B, 200B], response: 1kB, lasts: [3s, 9s]}
  held_request: {like: slow_connections, request: [8B, 400B]}
  download: {like: http, response: [60kB, 140kB]}
  bare_download: {like: download, request: 100B}
  datagrams: {like: udp_flood, turns: [10, 30], request: [1100B, 1400B]}

traffic:
  browsing: {kind: http, from: [phone, client], to: store, rate: 20/s}
  slow_clients: {kind: slow_request, from: phone, to: store, rate: 1/s}
  crowd: {kind: http, from: phone, to: store, rate: 20/s, at: 45s, for: 20s, every: 170s}

attacks:
  hold: {kind: held_request, from: bot, to: store, rate: 80/s, at: 20s, for: 27s, every: 240s}
  scrape: {kind: download, from: scraper, to: store, rate: 70/s, at: 80s, for: 33s, every: 240s}
  flood: {kind: datagrams, from: zombie, to: store, rate: 200/s, spoof: true, at: 140s, for: 24s, every: 240s}
  fetch: {kind: bare_download, from: bot, to: store, rate: 70/s, at: 200s, for: 30s, every: 240s}

detectors:
  run: [novelty_pooled]
  false_alerts: 6/h
