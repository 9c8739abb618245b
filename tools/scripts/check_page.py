#!/usr/bin/env python3
"""Checks the page of `offload serve` in headless Chromium, with Debian's chromium and chromium-driver.

Usage: check_page.py OFFLOAD [unittest's arguments]. With SCREENSHOTS set to a folder, it leaves pictures there.
The models are copies of a fixture whose tokens are changed, and biased so that each says a text of the test's choosing.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from check_server import FIXTURES, KEY, until
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select

# The fixture's first token that is no byte, and its end token.
FIRST_MERGE, END = 259, 2
HTML = (
    "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">\n\n"
    "[link](javascript:document.title='ran') ![picture](https://example.test/a.png) <b>bold</b>\n\n"
    "| <i>cell</i> | b |\n|---|---|\n| &amp; | `<br>` |\n\n```html\n</code><iframe src=x></iframe>\n```"
)
MARKDOWN = (
    "# Why\n\nAir scatters **blue** light *more*, as `1/x^4` says; snake_case_name and 2 * 3 * 4 stay.\n\n"
    "1. First\n   - nested\n2. Second\n\n> Quoted\n\n```py\nif a:\n    print('" + "wide " * 40 + "')\n```"
)
# What each model says, a token at a time.
SCRIPTS = {"markdown": ["<think>", "Let me see.", "</think>", MARKDOWN], "markup": ["Some ", "HTML", ":\n\n", HTML]}
offload = ""


def write_model(folder: Path, pieces: list[str]) -> None:
    shutil.copytree(FIXTURES / "llama", folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model = tokenizer["model"]
    model["vocab"] = {piece: index for piece, index in model["vocab"].items() if index < FIRST_MERGE}
    model["vocab"] |= {it.replace(" ", "Ġ").replace("\n", "Ċ"): FIRST_MERGE + index for index, it in enumerate(pieces)}
    model["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{# <think> #}{% for it in messages %}{{ it.content }}{% endfor %}?")


def open_browser() -> Any:
    options = webdriver.ChromeOptions()
    # Its sandbox cannot start as root, and it only shows our own page.
    for flag in ["--headless", "--no-sandbox", "--no-proxy-server", "--disable-background-networking"]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver") or sys.exit("chromedriver is not installed"))
    return webdriver.Chrome(options, service)


class Page(unittest.TestCase):
    """Drives the page in one browser, with a new server for each test."""

    browser: Any

    @classmethod
    def setUpClass(cls) -> None:
        cls.browser = cls.enterClassContext(open_browser())

    def open(self, *flags: str) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, pieces in SCRIPTS.items():
            write_model(folder / name, pieces)
        shutil.copytree(FIXTURES / "vision" / "smolvlm", folder / "seeing")
        self.log = folder / "log"
        command = [offload, "serve", str(folder), "--port=0", "--gpu=off", "--threads=1", "--temperature=0", *flags]
        with self.log.open("w") as log:
            server = subprocess.Popen(command, stderr=log, env=os.environ | {"OFFLOAD_API_KEY": ""})
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)
        self.url = until(lambda: re.search(r"(http://127.0.0.1:\d+),", self.log.read_text()))[1]
        self.resize(1280, 800)
        self.browser.get_log("browser")
        self.browser.get(self.url)

    def open_scripted(self, *flags: str) -> None:
        tokens = [*range(FIRST_MERGE, FIRST_MERGE + 4), END]
        biases = [f"--logit-bias={token}+{10_000 - 100 * place}" for place, token in enumerate(tokens)]
        self.open(*biases, "--presence-penalty=100000", "--context=256", *flags)

    def resize(self, width: int, height: int) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def find(self, selector: str) -> Any:
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector: str) -> list[str]:
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.browser.execute_script(script, selector)

    def send(self, model: str, *keys: str) -> None:
        until(lambda: self.texts("#model option"))
        Select(self.find("#model")).select_by_value(model)
        self.find("#message").send_keys(*keys, Keys.ENTER)

    def ask(self, model: str, *keys: str) -> None:
        self.send(model, *keys)
        until(self.find("#send").is_displayed)

    def test_markdown_thinking_and_a_change_of_model(self) -> None:
        self.open_scripted()
        self.ask("markdown", "Why is the sky", Keys.SHIFT, Keys.ENTER, Keys.NULL, "blue?")
        self.assertEqual(self.texts(".user"), ["Why is the sky\nblue?"])
        self.assertEqual(self.texts(".thinking div"), ["Let me see."])
        marked = self.texts(".text :is(h1, strong, em, p code, ol ul li, blockquote)")
        self.assertEqual(marked, ["Why", "blue", "more", "1/x^4", "nested", "Quoted"])
        self.assertTrue(self.texts("pre")[0].startswith("if a:\n    print"))
        until(lambda: "cpu decode" in self.texts("#timings td") and "llama" in self.texts("#plan")[0])
        for name, width, height in [("desktop", 1280, 800), ("phone", 360, 740)]:
            self.resize(width, height)
            if "SCREENSHOTS" in os.environ:
                self.browser.save_screenshot(f"{os.environ['SCREENSHOTS']}/{name}.png")
            self.assertLessEqual(self.browser.execute_script("return document.documentElement.scrollWidth"), width)
            self.assertLessEqual(self.find("#send").rect["y"] + self.find("#send").rect["height"], height)
        self.find("#clear").click()
        self.ask("markup", "Hi")
        self.assertEqual(self.texts(".byline"), ["markup, 5 tokens"])
        self.assertEqual(self.browser.get_log("browser"), [])

    def test_html_stays_text_and_nothing_is_fetched_from_outside(self) -> None:
        self.open_scripted()
        self.ask("markup", "<u>Hi</u>")
        self.assertEqual(self.texts("#messages :is(script, img, iframe, b, i, u, br)"), [])
        self.assertEqual((self.browser.title, self.texts(".text a")), ("offload", ["picture"]))
        for text in ["<u>Hi</u>", "<script>document.title", "<i>cell</i>", "&amp;", "</code><iframe src=x>"]:
            self.assertIn(text, self.texts("#messages")[0])
        fetched = self.browser.execute_script("return performance.getEntriesByType('resource').map((it) => it.name)")
        self.assertEqual([address for address in fetched if not address.startswith(self.url)], [])

    def test_an_answer_streams_until_it_is_stopped(self) -> None:
        self.open("--logit-bias=35+1000", "--context=100000")
        self.send("markup", "Hi")
        so_far = until(lambda: self.texts(".text")[0])
        until(lambda: len(self.texts(".text")[0]) > len(so_far) and "1 running" in self.texts("#timings")[0])
        self.find("#stop").click()
        until(lambda: "cancelled" in self.log.read_text() and self.find("#send").is_displayed())
        self.assertEqual((self.texts(".byline"), set(self.texts(".text")[0])), (["markup, stopped"], {"A"}))

    def test_an_image_is_sent_and_a_refused_one_is_kept(self) -> None:
        self.open("--logit-bias=60+1000", "--max-tokens=3")
        self.find("#files").send_keys(str(FIXTURES / "vision" / "wide.png"))
        until(self.find("#attached").is_displayed)
        self.ask("markup", "What is it?")
        self.assertIn("reads only text", self.find("#error").text)
        self.assertEqual((len(self.texts("#attached img")), self.texts("article")), (1, []))
        self.ask("seeing")
        self.assertEqual((self.texts(".user"), self.texts("#attached img")), (["What is it?"], []))
        self.assertEqual(self.find(".user img").get_property("naturalWidth"), 83)
        # Its three tiles have 48 tokens, and the text has 30.
        self.assertGreater(int(until(lambda: re.search(r"prompt (\d+)", self.log.read_text()))[1]), 78)
        if "SCREENSHOTS" in os.environ:
            self.resize(360, 740)
            self.find("#files").send_keys(str(FIXTURES / "vision" / "tall.png"))
            until(self.find("#attached").is_displayed)
            self.browser.save_screenshot(f"{os.environ['SCREENSHOTS']}/image.png")

    def test_a_key_is_asked_for(self) -> None:
        self.open_scripted(f"--api-key={KEY}")
        until(self.find("#login").is_displayed)
        self.find("#key").send_keys("wrong", Keys.ENTER)
        until(lambda: self.log.read_text().count("status 401") == 2)
        self.assertIn("missing or wrong", self.find("#error").text)
        self.find("#key").clear()
        self.find("#key").send_keys(KEY, Keys.ENTER)
        self.ask("markup", "Hi")
        self.assertEqual((self.texts(".byline"), self.find("#login").is_displayed()), (["markup, 5 tokens"], False))

    def test_a_refusal_is_shown_and_the_message_is_kept(self) -> None:
        self.open_scripted()
        self.ask("markup", "~" * 300)
        self.assertIn("prompt is too long", self.find("#error").text)
        self.assertEqual((self.find("#message").get_property("value"), self.texts("article")), ("~" * 300, []))


if __name__ == "__main__":
    offload = sys.argv.pop(1)
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"
    unittest.main()
