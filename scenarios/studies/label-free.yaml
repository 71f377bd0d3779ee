# The eight families against the detectors that need no attack labels, with two from scikit-learn.
extends: families.yaml

detectors:
  run: [novelty_pooled, ../../examples/outliers.py:Forest, ../../examples/outliers.py:Mahalanobis]
  baseline: Mahalanobis
