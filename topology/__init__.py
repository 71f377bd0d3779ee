"""The network: first as plain data, then built in Mininet inside the seal or modelled on a virtual clock."""
