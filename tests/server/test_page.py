"""The page, in headless Chromium. WebDriver is plain HTTP, so it needs no client library."""

import base64
import os
import shutil
import signal
import socket

import pytest
import requests
import vision
from hosts import eventually
from running import Running
from serving import scripted_model, serving

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromedriver and Chromium")

ENTER, PASTE = "\ue007", "\ue009v"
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
        eventually(lambda: len(self.texts(".assistant")) > count)
        return self.await_reply()

    def await_reply(self):
        eventually(lambda: self.texts("#send") == ["Send"])
        return self.texts(".note")[-1]

    def visit(self, server, width=1400, height=800):
        """With nothing left of an earlier server on that port."""
        self.devtools("Storage.clearDataForOrigin", origin=server.url, storageTypes="all")
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.call("/url", url="about:blank")
        self.call("/se/log", type="browser")
        self.call("/url", url=server.url)

    def devtools(self, command, **parameters):
        return self.call("/goog/cdp/execute", cmd=command, params=parameters)

    def save_screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("/screenshot", "GET")))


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
        browser.visit(server)
        first, second = eventually(lambda: browser.texts(".rank"))
        assert "Rank 0" in first and "ready" in first and "Weights" in first and "of 2" in second
        assert server.json("/status")["ranks"][1]["links"][0] in second
        assert len(browser.texts(".machine.ready")) == 2 and browser.texts(".cable") == ["shared memory"]
        assert browser.texts("#split") == ["2 ranks in a pipeline of 2 stages"]

        assert "11 tokens" in browser.say("How is the weather?")
        assert browser.texts(".reasoning div") == ["Look it up."]
        assert ", 0 cached" in browser.say("<i>Show</i> markup") and "128 cached" in browser.say("Now count")
        assert browser.texts(".user .plain")[1] == "<i>Show</i> markup"
        assert browser.texts(".assistant .text")[1].startswith('<img src=x onerror="document.title=1">')
        assert (browser.texts(".text strong"), browser.texts(".text pre")) == (["bold"], ["<b>code</b>\n"])
        assert not browser.texts("img, i") and browser.value("document.title") == "yoke"
        eventually(lambda: browser.texts("#generation_tps") != ["0"] != browser.texts("#cached_tokens"))

        loaded = browser.value("performance.getEntriesByType('resource').map(entry => entry.name)")
        assert loaded and all(name.startswith(server.url) for name in loaded)
        assert browser.call("/se/log", type="browser") == []
        browser.act("#clear", "click")
        eventually(lambda: not browser.texts(".message"))

        pid = server.json("/status")["ranks"][1]["pid"]
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: browser.texts(".machine.silent") and browser.texts(".cable.broken"))
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: browser.texts("#health") == ["The server does not answer"])


def test_the_key_is_asked_for_and_a_reply_can_be_stopped(browser, endless):
    with serving(endless, "--api-key", "secret") as server:
        browser.visit(server)
        assert "API key" in browser.say("Hello")
        browser.act("#key", "value", text="secret" + ENTER)
        eventually(lambda: browser.texts(".rank"))
        browser.value("document.getElementById('longest').value = 500000")
        browser.act(".regenerate", "click")
        eventually(lambda: browser.texts("#running") == ["1"] and browser.texts(".assistant .text")[-1])
        browser.act("#send", "click")
        eventually(lambda: browser.texts("#running") == ["0"] and browser.texts(".note") == ["Stopped"])


def test_images_are_attached_and_sent(browser, vision_model, tmp_path):
    paths = vision.saved(vision.pictures("qwen3_5"), tmp_path)
    with serving(vision_model("qwen3_5", max_position_embeddings=4096)) as server:
        browser.visit(server)
        eventually(lambda: not browser.value("document.getElementById('attach').hidden"))
        browser.value("document.getElementById('longest').value = 5")
        browser.act("#files", "value", text="\n".join(map(str, paths)))
        eventually(lambda: len(browser.texts("#attachments img")) == 2)
        browser.act("#attachments button", "click")
        assert "5 tokens" in browser.say("What is this?") and server.metric("encoded_images_total") == 1
        assert browser.value("[...document.images].map(image => image.naturalWidth)") == [24]
        assert not browser.texts("#attachments img")
        browser.call("/refresh")
        eventually(lambda: browser.value("[...document.images].map(image => image.naturalWidth)") == [24])


CODE = 'if a < b and c:\n    print("</pre>", ' + "x" * 90 + ")\n"
FULL = f"""## Plan
Some *stress*, ~~less~~, `code` and [a link](https://example.invalid/?a=1&b=2).

3. three
4. four
   - [x] nested

> quoted

| Name | Count |{" More |" * 9}
|---|--:|{"---|" * 9}
| ranks | 2 |

```python
{CODE}```
"""
HOSTILE = """<script>document.title = 1</script><img src=x onerror="document.title = 2">

<iframe src="/status"></iframe><style>* { display: none }</style><a href="/status" id="send">a</a>

[b](javascript:document.title=3) [c](JaVaScRiPt&#58;alert(1)) <javascript:alert(1)> [d](data:text/html,x)
[e](/models/unload) [f](//example.invalid) [g](https://example.invalid '" onclick="alert(1)')
![h](https://example.invalid/secret.png) ![i" onerror="alert(1)](data:image/png;base64,AAAA) &lt;b&gt;

```"><script>alert(1)</script>
j
```
"""


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    scripts = {"full": [FULL], "hostile": [HOSTILE], "nested": [">" * 3000 + " deep"], "count": ["one, two"]}
    return scripted_model(tmp_path_factory.mktemp("writer"), scripts)


def test_markdown_and_its_copy_button_at_390_pixels(browser, writer, tmp_path):
    with serving(writer, "--ranks", 2) as server:
        browser.visit(server, 390, 800)
        browser.say("full")
        wanted = {"h2": ["Plan"], "em": ["stress"], "del": ["less"], "ol[start='3'] ul li": ["☑ nested"]}
        wanted |= {
            "blockquote p": ["quoted"],
            "td[style*=right]": ["2"],
            "pre": [CODE],
            ".code small": ["python"],
        }
        wanted |= {"a[href='https://example.invalid/?a=1&b=2']": ["a link"]}
        assert {selector: browser.texts(f".text {selector}") for selector in wanted} == wanted
        browser.act(".code .copy", "click")
        browser.act("#prompt", "value", text=PASTE)
        assert browser.value("document.getElementById('prompt').value") == CODE
        for view, column in ("chat", "main"), ("conversations", "nav"), ("cluster", "aside"):
            browser.act(f"#tabs [value={view}]", "click")
            browser.save_screenshot(tmp_path / f"{view}.png")
            widths = "[...document.querySelectorAll(arguments[0])].map(node => node.scrollWidth)"
            assert browser.value(widths, f"html, {column}") == [390, 390]
            assert max(browser.value(widths, "#messages")) <= 390


def test_hostile_markdown_stays_text(browser, writer):
    with serving(writer) as server:
        browser.visit(server)
        browser.say("hostile")
        tags = browser.value("[...document.querySelectorAll('.text *')].map(node => node.localName)")
        assert set(tags) <= {"p", "span", "a", "div", "small", "button", "pre"}
        names = browser.value(
            "[...document.querySelectorAll('.text *')].flatMap(node => node.getAttributeNames())"
        )
        assert set(names) == {"class", "href", "title", "target", "rel", "type"}
        links = browser.value("[...document.querySelectorAll('.text a')].map(node => node.href)")
        assert links == ["https://example.invalid/", "https://example.invalid/secret.png"]
        assert (
            HOSTILE.split("\n")[0] in browser.texts(".text")[0] and browser.value("document.title") == "yoke"
        )
        browser.say("nested")
        assert "deep" in browser.texts(".text")[1] and browser.call("/se/log", type="browser") == []
        assert "limit" in server.refusal("/markdown", {"text": "a" * 300_000})


def test_conversations_survive_a_reload_and_can_be_edited(browser, writer):
    with serving(writer) as server:
        browser.visit(server)
        browser.say("full")
        browser.say("count")
        browser.call("/refresh")
        eventually(lambda: browser.texts(".text h2, .text > p:only-child") == ["Plan", "one, two"])
        browser.act(".edit", "click")
        browser.act(".editor textarea", "value", text=", or count")
        browser.act(".resend", "click")
        browser.await_reply()
        assert browser.texts(".user .plain, .text p") == ["full, or count", "one, two"]
        browser.act(".regenerate", "click")
        browser.await_reply()
        assert len(browser.texts(".message")) == 2 and server.metric('requests_total{status="200"}') == 4

        browser.act("#clear", "click")
        eventually(lambda: not browser.texts(".message"))
        browser.say("Again, full")
        assert browser.texts(".open") == ["Again, full", "full, or count"]
        browser.act("li:last-child .open", "click")
        eventually(
            lambda: browser.texts(".text p") == ["one, two"] and browser.texts("li:last-child.current")
        )
        browser.act(".current .remove", "click")
        eventually(lambda: browser.texts(".open") == ["Again, full"] and not browser.texts(".message"))
        browser.call("/refresh")
        eventually(lambda: browser.texts(".open") == ["Again, full"])


def test_models_are_picked_loaded_and_unloaded(browser, scripted, writer, embedder):
    with serving(scripted, "--served-model-name", "a", "--models", f"<b>={writer},e={embedder}") as server:
        browser.visit(server)
        eventually(lambda: browser.texts("#model option") == ["a", "<b>"])
        browser.act("#model option:last-child", "click")
        eventually(lambda: browser.texts("#split") == ["This model is not loaded"])
        assert browser.say("count").startswith("<b>: ") and browser.texts(".text p") == ["one, two"]
        eventually(lambda: browser.texts("#models button") == ["Unload", "Unload", "Load"])
        browser.act("#models .load", "click")
        eventually(lambda: browser.texts("#models button:enabled") == ["Unload"] * 3)
        browser.act("#models .unload", "click")
        eventually(lambda: browser.texts("#models button:enabled") == ["Load", "Unload", "Unload"])
        assert [model["name"] for model in server.json("/api/ps")["models"]] == ["<b>:latest", "e:latest"]
        browser.call("/refresh")
        eventually(lambda: browser.value("document.getElementById('model').value") == "<b>")
