"""A scenario worked out as plain data before anything runs: its site, its traffic, its faults and the truth."""
