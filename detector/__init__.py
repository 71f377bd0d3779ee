"""From flow records to alerts: window features, detectors and their gossip."""
