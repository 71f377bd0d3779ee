"""Intrusion detectors that are programs of their own. They raise alerts, which are scored like the others' scores."""
