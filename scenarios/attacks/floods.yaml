# Half of mixed.yaml, to learn from while the other half stays unseen.
extends: mixed.yaml
attacks: {abandoned_connections: null, port_scan: null, host_sweep: null, brute_force: null}
