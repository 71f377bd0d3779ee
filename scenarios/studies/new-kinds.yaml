# Six kinds of attack, and a site, that played no part in the design of the detectors. None of them is trained on.
extends: roles.yaml

kinds:
  uploads: {like: http, request: {median: 40kB, sigma: 0.3}, response: 200B}
  quick_resets: {like: http, ends: reset, lasts: [10ms, 100ms], response: 0B}
  scraping: {like: http, lasts: [1s, 3s], response: {median: 60kB, sigma: 0.2}}
  mail_logins: {like: brute_force, port: 25}

attacks:
  first: null
  second: null
  third: null
  ping_flood: &new {kind: ping_flood, from: bot, to: campus, rate: 0.3/s, at: 30s, for: 45s, every: 12m}
  amplification: {<<: *new, kind: amplification, to: dns, at: 150s}
  uploads: {<<: *new, kind: uploads, to: api, at: 270s}
  quick_resets: {<<: *new, kind: quick_resets, to: web, rate: 0.5/s, at: 390s}
  scraping: {<<: *new, kind: scraping, to: web, rate: 1/s, at: 510s}
  mail_logins: {<<: *new, kind: mail_logins, to: files, at: 630s}

detectors:
  run: [ppo_dgi, novelty_pooled, cusum_pooled]
  baseline: cusum_pooled
