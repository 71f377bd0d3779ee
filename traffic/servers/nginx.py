"""The configuration of nginx: one process, which answers every request with the asked number of zeros."""

from pathlib import Path

from traffic.servers.requests import IDLE_S, MOST_RESPONSE

BACKLOG = 511
SYN_ACK_RETRIES = 2  # so that the kernel has forgotten a half-open flow before its port is used again


def prepare(folder: Path, port: int, connections: int) -> None:
    """Write its files into an empty folder."""
    with (folder / "zeros").open("wb") as file:
        file.truncate(MOST_RESPONSE)  # a sparse file, which takes no space
    unused = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"""daemon off;
        master_process off;
        pid nginx.pid;
        error_log stderr warn;
        events {{ worker_connections {connections + 1}; }}  # the listening socket takes one
        http {{
            {unused}
            access_log off;
            server_tokens off;
            etag off;
            client_header_timeout {IDLE_S}s;
            keepalive_timeout {IDLE_S}s;
            large_client_header_buffers 2 64k;
            server {{
                listen {port} backlog={BACKLOG};
                root .;
                try_files /zeros =404;
            }}
        }}"""
    )


def arguments(folder: Path) -> list[str]:
    return ["-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
