"""The figures of a run, from its outcome and the truth; and their comparison over runs."""
