# The collaboration study again, with a real web server's visitors under a real rise and fall of the rate.
# docs/findings/collaboration.md has the command, which names the two files.
extends: collaboration.yaml

traffic:
  browsing: {kind: resample, swing: 0%, profile: {begin: "1998-06-30 12:00:00"}}
  rush: null

detectors:
  run: [ppo_dgi, ppo, cusum_pooled, cusum_balancer, cusum]
