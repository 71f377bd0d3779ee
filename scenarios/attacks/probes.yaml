# The half of mixed.yaml that floods.yaml leaves out.
extends: mixed.yaml
attacks: {syn_flood: null, udp_flood: null, http_flood: null, slow_connections: null}
