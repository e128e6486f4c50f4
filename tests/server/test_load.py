"""Full queues, clients that leave or stall, signals, and ranks that fail."""

import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually
from serving import CHAT, SPLITS, serving, user

PATH = "/v1/completions"
FOREVER = {"prompt": "a", "max_tokens": 500_000}
SHORT = {"prompt": "b", "max_tokens": 3}


def test_a_full_queue_gives_429(endless):
    with serving(endless, "--decode-concurrency", 1, "--max-queue", 1) as server:
        first = server.send(PATH, FOREVER)
        server.await_status(running=1)
        second = server.send(PATH, SHORT)
        server.await_status(waiting=1)
        response = server.fetch(PATH, SHORT)
        assert (response.status, response.headers["Retry-After"]) == (429, "1") and "queue" in response.text
        error = server.json("/v1/messages", {"messages": user("b"), "max_tokens": 1}, 429)["error"]
        assert error["type"] == "rate_limit_error"
        first.close()
        assert second.getresponse().status == 200
        eventually(
            lambda: [server.metric(f'requests_total{{status="{n}"}}') for n in (200, 429, 499)] == [1, 2, 1]
        )


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_stops_its_work_and_keeps_its_prompt(endless, split, streamed):
    with serving(endless, *SPLITS[split]) as server:
        connection = server.send(PATH, {"prompt": "a" * 200_000, "stream": streamed})
        eventually(lambda: server.metric("prompt_tokens_total") >= 512)
        connection.close()
        cached = server.await_status(running=0)["cached_tokens"]
        assert cached == server.metric("prompt_tokens_total") < 200_000
        usage = server.json(PATH, {"prompt": "a" * (cached + 1), "max_tokens": 1})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_a_long_prompt_is_kept_alive_and_holds_up_no_reply(endless):
    with serving(endless) as server:
        request = {"messages": user("a" * 500_000), "max_tokens": 1, "stream": True}
        chat, message = (server.send(path, request).getresponse() for path in (CHAT, "/v1/messages"))
        assert (
            next(found for line in chat if (found := re.match(rb": keepalive \d+/(\d+)", line)))[1]
            == b"500003"
        )
        assert any(line == b"event: ping\n" for line in message)
        assert server.json(PATH, SHORT)["usage"]["completion_tokens"] == 3
        server.await_status(running=2)
        chat.close(), message.close()


def test_a_reader_that_stalls_holds_nobody_up(endless):
    body = json.dumps({"prompt": "a", "max_tokens": 2000, "n": 4, "logprobs": 20, "stream": True})
    with serving(endless) as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(f"POST {PATH} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: server.metric("generated_tokens_total") == 8000, 60)
        server.json(PATH, SHORT)
        text = stalled.makefile("rb").read()
        assert (
            len(text) > 10e6 and text.count(b'"finish_reason":"length"') == 4 and text.endswith(b"[DONE]\n\n")
        )


@pytest.mark.parametrize("split", ["one", "pipeline"])
def test_sigterm_finishes_what_is_under_way(endless, split):
    with serving(endless, *SPLITS[split], "--decode-concurrency", 1) as server:
        pids = [rank["pid"] for rank in server.json("/status")["ranks"]]
        first = server.send(PATH, FOREVER)
        server.await_status(running=1)
        queued = server.send(PATH, SHORT)
        server.await_status(waiting=1)
        server.process.send_signal(signal.SIGTERM)
        server.await_status(status="draining")
        assert server.json("/health", status=503)["status"] == "draining"
        assert "shutting down" in server.refusal(PATH, SHORT, 503)
        generated = server.metric("generated_tokens_total")
        eventually(lambda: server.metric("generated_tokens_total") > generated)
        first.close()
        assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 3
        server.finish(0)
        server.assert_gone(pids)


def test_the_drain_has_an_end_that_each_api_tells_of(endless):
    chat = {"messages": user("a"), "max_tokens": 200_000}
    requests = {
        CHAT: chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "a", "max_output_tokens": 200_000},
    }
    with serving(endless, "--drain-seconds", 0) as server, ThreadPoolExecutor() as pool:
        whole = server.send(PATH, FOREVER)
        streams = pool.map(server.events, requests, requests.values())
        server.await_status(running=4)
        server.process.send_signal(signal.SIGTERM)
        chat, message, response = (events[-1] for events in streams)
        assert "shut down" in chat["error"]["message"] == message["error"]["message"]
        assert (response["type"], response["response"]["error"]["message"]) == (
            "response.failed",
            chat["error"]["message"],
        )
        assert whole.getresponse().status == 503
        server.finish(0)


def test_health_is_green_only_while_every_rank_answers(endless):
    with serving(endless, "--ranks", 3) as server:
        ranks = server.json("/status")["ranks"]
        assert [rank["state"] for rank in ranks] == ["ready"] * 3 and server.json("/health") == {
            "status": "ok"
        }
        assert sum(rank["layers"] for rank in ranks) == 7 and ranks[0]["links"][1]
        os.kill(ranks[2]["pid"], signal.SIGSTOP)
        try:
            waiting = server.send(PATH, SHORT)
            eventually(lambda: server.fetch("/health").status == 503)
            assert "rank 2" in server.json("/health", status=503)["reason"]
            assert (
                server.json("/status")["ranks"][2]["state"] == "silent"
                and server.metric('rank_up{rank="2"}') == 0
            )
        finally:
            os.kill(ranks[2]["pid"], signal.SIGCONT)
        assert waiting.getresponse().status == 200
        eventually(lambda: server.fetch("/health").status == 200)


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_without_restarts_a_dead_rank_fails_its_requests_and_the_server(endless, split):
    with serving(endless, *SPLITS[split], "--restarts", 0) as server:
        connection = server.send(PATH, FOREVER)
        os.kill(server.await_status(running=1)["ranks"][1]["pid"], signal.SIGKILL)
        response = connection.getresponse()
        assert response.status == 503 and "rank 1" in json.load(response)["error"]["message"]
        server.finish(1)
