"""The chat page, in Chromium."""

import json
import re
import shutil

import pytest
from conftest import needs_programs
from test_serve import serving, wait_until, write_model

playwright = pytest.importorskip("playwright.sync_api", reason="the page's tests need playwright and chromium")
pytestmark = needs_programs("chromium")

MARKUP = [
    "<b>Bold</b>",
    "\n\n",
    "<img src=x onerror=\"document.title='ran'\">",
    "<script>document.title='ran'</script>",
]


@pytest.fixture(scope="module")
def page():
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium")) as app,
    ):
        yield app.new_page()


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def test_a_chat_with_a_key_and_markup(tmp_path, page):
    requests = []
    page.on("request", lambda request: requests.append(request))
    with serving(write_model(tmp_path, MARKUP), key="the-key", loading={"context": 200}) as served:
        page.goto(served.url)
        playwright.expect(page.locator("#error")).to_have_text("This server needs its API key.")
        page.fill("#key", "the-key")
        for turn in range(2):
            say(page, "<i>Hi</i>")
            playwright.expect(page.locator(".speed").nth(turn)).to_have_text(re.compile("^5 tokens.*the first after"))
            playwright.expect(page.locator("#send")).to_have_text("Send")
        said = ["<i>Hi</i>", "".join(MARKUP), "<i>Hi</i>"]
        assert page.locator(".user, .assistant").all_text_contents() == [*said, said[1]]
        assert page.locator("#log p *").count() == 0 and page.title() == "bitlathe"
        assert [message["content"] for message in json.loads(requests[-1].post_data)["messages"]] == said
        assert page.text_content("#model") == "tiny" and all(each.url.startswith(served.url) for each in requests)

        say(page, "Too long. " * 20)
        playwright.expect(page.locator("#error")).to_contain_text("the context is 200")
        assert page.input_value("#message") == "Too long. " * 20


def test_text_shows_as_it_comes_and_can_be_stopped(tmp_path, page, monkeypatch):
    with serving(write_model(tmp_path, ["<think>Hmm</think>", "On ", "and on. "], "{# <think> #}Go:")) as served:
        submit = served.llm._submit

        def endless(prompts, max_tokens, options, **named):
            return submit(prompts, max_tokens, options | {"ignore_eos": True}, **named)

        monkeypatch.setattr(served.llm, "_submit", endless)
        page.goto(served.url)
        say(page, "Go")
        playwright.expect(page.locator(".assistant")).to_contain_text("On and on. ")
        assert page.text_content(".reasoning") == "Hmm"
        playwright.expect(page.locator(".speed")).to_contain_text("tokens/s")
        page.click("text=Stop")
        wait_until(lambda: served.metric("sequences") == served.metric("pages_in_use") == 0)
        assert page.text_content(".assistant").startswith("On and on. ") and page.text_content("#error") == ""
