# dos.yaml with short windows and light traffic, so that a test can run it in seconds.
extends: ../scenarios/dos.yaml
duration: 6s
traffic:
  browsing: {rate: 12/s}
attacks:
  flood: {at: 1s, for: 4s}
detectors: {window: 1s, run: [always], false_alerts: 10/h}
gossip: {deadline: 400ms}
