# Does attention help where hosts differ? They have other roles and loads, and each attack is on three of them: never
# the same three as in training. Run it with --engine simulate.
duration: 204m

topology:
  subnets:
    outside: {hosts: {client: 8, bot: 4}}
    campus: {hosts: {web: 3, api: 3, files: 3, dns: 1}}
  nat:
    gateway: {hides: outside}
  links:
    default: {delay: 2ms, rate: 1Gbit}
    outside: {delay: 30ms, jitter: 5ms}

kinds:
  call: {like: http, lasts: {median: 80ms, sigma: 0.6, most: 5s}, response: {median: 900B, sigma: 0.8, most: 100kB}}

traffic:
  pages: {kind: http, from: outside, to: web, rate: 9/s, abandon: 10%, swing: 30%}
  calls: {kind: call, from: outside, to: api, rate: 6/s, abandon: 25%}
  listings: {kind: http, from: outside, to: files, rate: 2/s, abandon: 40%}
  logins: {kind: ssh, from: outside, to: files, rate: 0.1/s}
  lookups: {kind: dns, from: outside, to: dns, rate: 3/s}
  checks: {kind: ping, from: outside, to: campus, rate: 0.2/s}

attacks:
  first: &few {kind: abandoned_connections, from: bot, to: [web1, api2, files3], rate: 1.2/s, at: 2m, for: 2m, every: 18m}
  second: {<<: *few, to: [web2, web3, api1], at: 8m}
  third: {<<: *few, to: [api3, files1, files2], at: 14m}

detectors:
  run: [ppo_dgi, ppo_mean, cusum_pooled, cusum]
  baseline: ppo_mean
  training:
    attacks:
      a: {<<: *few, to: [web1, api1, files1]}
      b: {<<: *few, to: [web2, api2, files2]}
      c: {<<: *few, to: [web3, api3, files3]}
      d: {<<: *few, to: [web1, web2, api3]}
      e: {<<: *few, to: [api1, api2, files3]}
      f: {<<: *few, to: [web3, files1, files2]}

sweep:
  seed: [101, 102, 103]
  detectors.training.seed: [1, 2, 3]
