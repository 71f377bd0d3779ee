"""From a scenario's detectors to trained models with thresholds."""
