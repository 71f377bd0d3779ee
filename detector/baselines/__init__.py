"""Classical detectors and fixed rules, to show what a learned result is worth."""
