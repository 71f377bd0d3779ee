"""Web servers' access logs, in Common or Combined Log Format: each request becomes one TCP connection.

A log gives the client, the second and the size of the response's body. All else is assumed, as `NOTE` says.
"""

import polars as pl

from traffic.requests import LEAST_S, connection

# Apache's vhost_combined puts the server's name and port first. Combined adds the referrer and the user agent.
LINE = (
    r'^\s*(?:[\w.-]+:\d+ )?(?P<src>\S+) \S+ [^\[]*\[(?P<start>[^\]]+)\] "(?P<request>.*?)" '
    r'(?:\d{3}|-) (?P<body>\d{1,15}|-)(?: (?P<headers>".*?" ".*?"))?(?:\s|$)'
)
_HEADERS = 250  # bytes that the log leaves out, of a request and of a response
_FIRST_PORT, _PORTS = 32768, 28232  # those that Linux gives to clients
NOTE = (
    f"An access log holds no packets. Each request is taken as one connection to port 80, with {_HEADERS} bytes "
    f"of headers each way, which lasts {LEAST_S:g} s and a second more for each megabyte."
)


def connections(lines: pl.DataFrame) -> pl.DataFrame:
    """The `testbed` format's columns as text, from each `line` and `number`. `src` is null for other lines."""
    logged = pl.col("request").str.len_bytes() + pl.col("headers").str.len_bytes().fill_null(0)
    request, response = _HEADERS + logged, _HEADERS + pl.col("body").cast(pl.Int64, strict=False).fill_null(0)
    parts = lines.with_columns(pl.col("line").str.extract_groups(LINE)).unnest("line")
    return parts.select(
        "start",
        "src",
        sport=_FIRST_PORT + pl.col("number") % _PORTS,
        dst=pl.lit("server"),
        dport=80,
        proto=pl.lit("tcp"),
        state=pl.lit("closed"),
        **connection(request, response),
    ).cast(pl.String)
