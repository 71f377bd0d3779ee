"""The model of real TCP connections to nginx, which stands in for them in simulation and training."""
