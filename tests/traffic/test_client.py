"""The real client, against servers on loopback that answer in various ways."""

import socket
import threading
import time

import httptools
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from traffic.servers.client import Client
from traffic.servers.requests import LEAST_REQUEST, MOST_REQUEST, OUTCOMES, REQUEST, request_text
from traffic.servers.settings import fill

OK = b"HTTP/1.1 200 OK\r\n"


class Parsed:
    complete = False

    def on_message_complete(self):
        self.complete = True


@given(st.integers(LEAST_REQUEST, MOST_REQUEST), st.sampled_from([0, 236, 10**9]))
def test_a_request_has_its_size_and_is_finished_only_if_it_expects_an_answer(size, response):
    text, parsed = request_text(size, response), Parsed()
    httptools.HttpRequestParser(parsed).feed_data(text)
    assert (len(text), parsed.complete) == (size, bool(response))


@given(st.text(min_size=1))
def test_a_value_never_becomes_more_than_its_word(value):
    assert fill("curl 'a b' x{to}y {other}", to=value) == ["curl", "a b", f"x{value}y", "{other}"]


@pytest.mark.parametrize(
    ("answer", "closes", "outcome"),
    [
        (OK + b"Content-Length: 2\r\n\r\nhi", False, "served"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n", False, "served"),
        (OK + b"\r\nuntil the end", True, "served"),
        (b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n", False, "error"),
        (b"SSH-2.0-server\r\n", False, "error"),
        (OK + b"Content-Length: 9\r\n\r\ncut", True, "refused"),
        (b"", True, "refused"),
        (OK + b"Content-Length: 9\r\n\r\nstalls", False, "timed_out"),
    ],
)
def test_only_a_whole_good_answer_counts_as_served(answer, closes, outcome):
    def serve():
        with listener.accept()[0] as connection:
            received.append(connection.recv(200, socket.MSG_WAITALL))
            connection.sendall(answer)
            if not closes:
                finished.wait(60)

    def dial(_):
        tcp = socket.create_connection(listener.getsockname())
        tcp.setblocking(False)
        return tcp

    requests, received, finished = np.zeros(1, REQUEST), [], threading.Event()
    patience = 0.1 if outcome == "timed_out" else 60
    requests[["size", "response", "pieces", "pace", "gives_up"]] = 200, 300, 3, 0.005, patience
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, began = threading.Thread(target=serve), time.monotonic()
        server.start()
        reports = Client(requests, dial, lambda: time.monotonic() - began).run(60)
        [(_, number, result)] = next(results for results, _ in reports if results)
        finished.set()
        server.join()
    assert (number, OUTCOMES[result], received) == (0, outcome, [request_text(200, 300)])
