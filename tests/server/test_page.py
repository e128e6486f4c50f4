"""The page, in headless Chromium. WebDriver is plain HTTP, so it needs no client library."""

import os
import shutil
import signal
import socket

import pytest
import requests
import vision
from hosts import eventually
from running import Running
from serving import serving

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromedriver and Chromium")

ENTER = "\ue007"
# It can resolve no name, so nothing leaves this computer.
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/session"
        wishes = {"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "SEVERE"}}
        self.url += "/" + self.call("", capabilities={"alwaysMatch": wishes})["sessionId"]

    def call(self, path, method="POST", **body):
        response = requests.request(method, self.url + path, json=body, timeout=60)
        assert response.ok, response.text
        return response.json()["value"]

    def value(self, expression, *arguments):
        return self.call("/execute/sync", script=f"return {expression}", args=arguments)

    def texts(self, selector):
        return self.value(
            "[...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector
        )

    def act(self, selector, action, **body):
        [element] = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/{action}", **body)

    def say(self, text):
        """Gives the line below the reply."""
        count = len(self.texts(".assistant"))
        self.act("#prompt", "value", text=text + ENTER)
        eventually(lambda: len(self.texts(".assistant")) > count and self.texts("#send") == ["Send"])
        return self.texts(".assistant small")[-1]


def port_free_in_both_families():
    """With --port=0, chromedriver takes a port for IPv6, and exits if an IPv4 socket has that one."""
    dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if dual else socket.AF_INET) as probe:
        if dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    port = port_free_in_both_families()
    driver = Running(["chromedriver", f"--port={port}"], tmp_path_factory.mktemp("driver"))
    try:
        eventually(lambda: "successfully" in driver.stdout or driver.process.poll() is not None, 60)
        assert driver.process.poll() is None, driver.stdout + driver.stderr
        browser = Browser(port)
        yield browser
        browser.call("", "DELETE")
    finally:
        os.killpg(driver.process.pid, signal.SIGKILL)  # with its browser
        driver.process.wait()


def test_a_chat_beside_the_cluster(browser, scripted):
    with serving(scripted, "--ranks", 2) as server:
        browser.call("/url", url=server.url)
        first, second = eventually(lambda: browser.texts(".rank"))
        assert "Rank 0" in first and "ready" in first and "Weights" in first and "of 2" in second
        assert server.json("/status")["ranks"][1]["links"][0] in second
        assert browser.texts("#split") == ["2 ranks in a pipeline of 2 stages"]

        assert "11 tokens" in browser.say("How is the weather?")
        assert browser.texts(".reasoning div") == ["Look it up."]
        assert ", 0 cached" in browser.say("<i>Show</i> markup") and "128 cached" in browser.say("Now count")
        assert browser.texts(".user")[1] == "<i>Show</i> markup"
        assert browser.texts(".assistant .text")[1].startswith('<img src=x onerror="document.title=1">')
        assert (browser.texts(".text b"), browser.texts(".text pre")) == (["bold"], ["<b>code</b>"])
        assert not browser.texts("img, i") and browser.value("document.title") == "yoke"
        eventually(lambda: browser.texts("#generation_tps") != ["0"] != browser.texts("#cached_tokens"))

        loaded = browser.value("performance.getEntriesByType('resource').map(entry => entry.name)")
        assert loaded and all(name.startswith(server.url) for name in loaded)
        assert browser.call("/se/log", type="browser") == []
        browser.act("#clear", "click")
        assert not browser.texts(".message")
    eventually(lambda: browser.texts("#health") == ["The server does not answer"])


def test_the_key_is_asked_for_and_a_reply_can_be_stopped(browser, endless):
    with serving(endless, "--api-key", "secret") as server:
        browser.call("/url", url=server.url)
        assert "API key" in browser.say("Hello")
        browser.act("#key", "value", text="secret" + ENTER)
        eventually(lambda: browser.texts(".rank"))
        browser.value("document.getElementById('longest').value = 500000")
        browser.act("#send", "click")
        eventually(lambda: browser.texts("#running") == ["1"] and browser.texts(".assistant .text")[-1])
        browser.act("#send", "click")
        eventually(
            lambda: browser.texts("#running") == ["0"] and browser.texts(".assistant small")[-1] == "Stopped"
        )


def test_images_are_attached_and_sent(browser, vision_model, tmp_path):
    paths = vision.saved(vision.pictures("qwen3_5"), tmp_path)
    with serving(vision_model("qwen3_5", max_position_embeddings=4096)) as server:
        browser.call("/url", url=server.url)
        eventually(lambda: not browser.value("document.getElementById('attach').hidden"))
        browser.value("document.getElementById('longest').value = 5")
        browser.act("#files", "value", text="\n".join(map(str, paths)))
        eventually(lambda: len(browser.texts("#attachments img")) == 2)
        browser.act("#attachments button", "click")
        assert "5 tokens" in browser.say("What is this?") and server.metric("encoded_images_total") == 1
        assert browser.value("[...document.images].map(image => image.naturalWidth)") == [24]
        assert not browser.texts("#attachments img")
