"""Real servers and real programs: their settings, the requests that flows carry, the client, and nginx."""
