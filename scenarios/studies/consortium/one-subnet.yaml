# The same hosts and rates in one subnet, with no organisations: what the wide-area network and the means cost.
extends: together.yaml
name: consortium-one-subnet
topology:
  routers: [paris]
  wan: null
  subnets:
    nl_lan: null
    fr_lan: null
    es_lan: null
    it_lan: null
    at_lan: null
    lan: {hosts: {nl_web: 3, fr_web: 3, es_web: 3, it_web: 3, at_web: 3}}
  nat: {nl_gate: null, fr_gate: null, es_gate: null, it_gate: null, at_gate: null}
organisations: null
sweep:
  gossip.graph: null
