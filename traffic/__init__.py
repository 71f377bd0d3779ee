"""Flows, the packets that carry them, and the way back from captured packets to flow records."""
