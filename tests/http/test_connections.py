"""Requests as they come over the wire: late, in pieces, or with offers that the server does not take."""

import http.client
import json
import socket
import time

import pytest

from tests.serving.harness import ANSWER, DEADLINE, PROMPT, aborting, wait_for

from .harness import KEY

BODY = json.dumps({"prompt": PROMPT, "max_tokens": 40}).encode()
START = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n".encode()
SIZED = b"Content-Length: %d\r\n\r\n" % len(BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
# What java.net.http.HttpClient adds to a request for an http:// address.
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\nUpgrade: h2c\r\n"


def connect(server):
    return socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=DEADLINE)


def reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize(
    "pieces",
    [
        [START + H2C + SIZED + BODY],
        [START + H2C + SIZED, BODY],
        [START + H2C[:-5], H2C[-5:] + SIZED + BODY[:9], BODY[9:]],
        [START + H2C + CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)],
        [START + b"Connection: upgrade\r\nUpgrade: websocket\r\n" + SIZED + BODY],
    ],
    ids=["whole", "head-first", "cut", "chunked", "websocket"],
)
def test_an_offer_to_upgrade_is_passed_over(server, pieces):
    with connect(server) as connection:
        for _ in range(2):  # and the connection stays in step
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.02)
            status, answer = reply(connection)
            assert (status, answer["choices"][0]["text"]) == (200, ANSWER)


def test_a_half_sent_request_is_timed_out_and_an_idle_connection_is_not(tight, logged):
    halves = [START[:8], START, START + b"X-Request-Id: half\r\n" + SIZED + BODY[:5], START + CHUNKED + b"5\r\nab"]
    idle, reused, silent, *others = (connect(tight) for _ in range(3 + len(halves)))
    for connection in (idle, reused):
        connection.sendall(START + SIZED + BODY)
    for connection, half in zip(others, halves, strict=True):
        connection.sendall(half)
    assert reply(idle)[0] == reply(reused)[0] == 200
    reused.sendall(START)
    for connection in (*others, reused):
        with connection:
            assert reply(connection)[0] == 408 and connection.recv(1) == b""
    with silent, idle:
        assert silent.recv(1) == b""
        idle.sendall(START + SIZED + BODY)
        assert reply(idle)[0] == 200
    assert logged(id="half")[0].figures["status"] == 408


def test_a_trickle_does_not_keep_a_request_open(tight):
    with connect(tight) as connection:
        connection.sendall(START + b"Content-Length: 100000\r\n\r\n")
        connection.settimeout(0.1)
        for _ in range(DEADLINE * 10):
            try:
                assert connection.recv(12) == b"HTTP/1.1 408"
                return
            except TimeoutError:
                connection.sendall(b" ")
    pytest.fail("it stayed open")


def test_a_slow_body_that_keeps_coming_is_served(tight):
    padding = [b" " * 4096] * 10
    with connect(tight) as connection:
        connection.sendall(START + b"Content-Length: %d\r\n\r\n" % (len(BODY) + 40960) + BODY)
        for piece in padding:
            time.sleep(0.2)
            connection.sendall(piece)
        assert reply(connection)[0] == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (START + b"X-Long: " + b"a" * 66_000, 431),
        (b"GET /" + b"a" * 66_000, 431),
        (START + b"a: b\r\n" * 11_000, 431),
        (START + CHUNKED + b"0\r\n" + b"a: b\r\n" * 174_750, 413),
        (START + b"Content-Encoding: gzip\r\n" + SIZED + BODY, 415),
        (START + b"Content-Length: many\r\n\r\n", 400),
        (b"CONNECT test:80 HTTP/1.1\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01", 400),
    ],
    ids=["header", "url", "headers", "trailers", "gzip", "length", "connect", "tls"],
)
def test_what_cannot_be_read_is_refused_with_the_cause(server, logged, sent, status):
    with connect(server) as connection:
        connection.sendall(sent)
        got, answer = reply(connection)
    assert got == status and answer["error"]["message"]
    assert len(logged(status=status)) == 1


def test_pipelined_requests_are_served_up_to_a_limit(server):
    def answered(count):
        request = b"GET /version HTTP/1.1\r\n"
        with connect(server) as connection, connection.makefile("rb") as replies:
            connection.sendall((request + b"\r\n") * (count - 1) + request + b"Connection: close\r\n\r\n")
            return replies.read().count(b"200 OK")

    assert answered(60) == 60 and answered(500) < 70


def test_leaving_aborts_a_request_that_has_another_pipelined_behind_it(server):
    endless = json.dumps({"prompt": PROMPT, "max_tokens": 2000, "ignore_eos": True}).encode()
    before = server.engine.stats().generated_tokens
    with aborting(server.engine), connect(server) as connection:
        connection.sendall(START + b"Content-Length: %d\r\n\r\n" % len(endless) + endless + START + SIZED + BODY)
        wait_for(lambda: server.engine.stats().generated_tokens > before)
