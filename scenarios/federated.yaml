# The shop of dos.yaml, whose servers train one detector together and keep their windows to themselves.
# For privacy: --set detectors.run.0.privacy.epsilon=1
extends: dos.yaml
name: federated

topology:
  subnets:
    cloud: {cidr: 10.3.0.0/24, hosts: {hub: 1}}
  links:
    cloud: {delay: 10ms, rate: 20Mbit}

detectors:
  hosts: web
  run:
    - {use: federated, server: hub, rounds: 20, deadline: 20s}
    - cusum
