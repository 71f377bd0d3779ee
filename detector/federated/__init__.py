"""Federated learning of a binary classifier, with differential privacy and robust aggregation.

Each round, every `Client` turns the global weights into new ones, and the `Aggregator` combines those
that arrive. Weights are one flat float32 array, so any transport will do; `rounds.federate` is the one
that uses none. Nothing is imported here, so that `settings` loads without torch.
"""
