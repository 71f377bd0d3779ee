"""Classes of flows: learning them from benign traffic, counting them, and telling when a count is too high."""
