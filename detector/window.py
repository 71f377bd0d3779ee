"""What a detector knows of one window at one host. A flow is *active* if it had a packet in the window."""

import numpy as np

COUNTS = {
    "packets_in": "packets received",
    "packets_out": "packets sent",
    "bytes_in": "IP bytes received",
    "bytes_out": "IP bytes sent",
    "flows_in": "active flows that another host opened",
    "flows_out": "active flows that this host opened",
    "tcp": "active TCP flows",
    "udp": "active UDP flows",
    "icmp": "active ICMP flows",
    "other": "active flows of other protocols",
    "syns": "SYN packets without ACK",
    "fins": "FIN packets",
    "resets": "RST packets",
    "pushes": "PSH packets",
    "requests": "packets with a payload from the side that opened the flow",
    "opened": "flows that began",
    "asked": "flows that sent their first request",
    "talkative": "active flows with more than 3 requests so far",
    "closed": "active connections that have closed or been reset",
    "refused": "of those, closed within 3 packets and with no request",
    "closed_small": "of those, answered with under 3,000 bytes",
    "closed_talkative": "of those, with more than 3 requests in under 5 s",
    "unanswered": "flows that fell silent for 0.5 s with nothing sent back",
    "half_open": "connections that fell silent for 0.5 s in the handshake",
    "abandoned": "connections that fell silent for 0.5 s after the handshake, with no request",
    "unfinished": "connections open at the window's end and heard from in the last 15 s",
    "lingering": "of those, older than 5 s and with a request",
    "sources": "distinct addresses among active flows in",
    "ports": "distinct destination ports among active flows in",
}
SPREADS = {
    "duration_mean": "seconds that active flows have lasted: mean",
    "duration_std": "standard deviation",
    "duration_max": "longest",
    "log_bytes_mean": "log2 of active flows' bytes so far: mean",
    "log_bytes_std": "standard deviation",
    "log_bytes_min": "least",
    "log_bytes_max": "most",
    "size_mean": "packet size in IP bytes: mean",
    "size_std": "standard deviation",
    "size_min": "smallest",
    "size_max": "largest",
}
FEATURES = [*COUNTS, *SPREADS]
WINDOW = np.dtype([(name, "f8") for name in FEATURES])
