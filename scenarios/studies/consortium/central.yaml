# A central sensor at a hub that all traffic passes, against gossip: whole, without the hub, and without one member.
extends: ../../consortium.yaml
name: consortium-central
duration: 10h
topology:
  routers: [amsterdam, paris, madrid, rome, vienna, hub, internet]
  wan:
    uplink: {between: [internet, hub], delay: 1ms}
    backup: {between: [internet, paris], delay: 10ms}
    to_amsterdam: {between: [hub, amsterdam], delay: 6ms}
    to_paris: {between: [hub, paris], delay: 6ms}
    to_madrid: {between: [hub, madrid], delay: 15ms}
    to_rome: {between: [hub, rome], delay: 10ms}
    to_vienna: {between: [hub, vienna], delay: 6ms}
  subnets:
    public: {router: internet}
detectors:
  run: [cusum_pooled, {use: cusum, name: central, hosts: hub}]
sweep:
  faults:
    - []
    - [{at: 0s, link: hub, down: true}]
    - [{at: 0s, link: nl_lan, down: true}]
    - [{at: 0s, link: fr_lan, down: true}]
    - [{at: 0s, link: es_lan, down: true}]
    - [{at: 0s, link: it_lan, down: true}]
    - [{at: 0s, link: at_lan, down: true}]
