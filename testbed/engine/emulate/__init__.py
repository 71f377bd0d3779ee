"""The engine with real namespaces and packets. `live` is the part that runs inside the seal."""
