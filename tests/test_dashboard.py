"""The dashboard: its routes, and the page in a real browser."""

import os
import random
import re

import browsing
import pytest
from image_tools import message, png
from mock_upstream import Upstream, chunk, dead_url, front, whole
from pdfs import pdf
from serving import DEFAULTS, read_events, serve, wait_until

STATE = "/dashboard/state"
MARKUP = '<img src=x onerror="document.title=`run`"><script>document.title="run"</script></textarea><b>&amp;'
FILLER = [f"Shelf {i} of the café’s store room 📦 holds nothing but dust.\n\n" for i in range(60)]
NEEDLE = f"The password of the safe is marzipan {MARKUP} today."
DOCUMENT = "".join([*FILLER[:40], NEEDLE, "\n\n", *FILLER[40:]]).strip()
QUESTION = f"What is the password of the safe? {MARKUP}"
ATTACHED = f"==> {MARKUP}.txt <==\n{DOCUMENT}\n\n{QUESTION}"


@pytest.fixture(scope="module")
def chromium():
    if not browsing.is_installed():
        pytest.skip("chromium and chromium-driver are not installed")
    with browsing.open_browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """In every test, no text may become an element or run, and the console must stay silent."""
    chromium.emulate(1280, 900)
    yield chromium
    title, made = chromium.title, chromium.find_elements("css selector", "main img, main script")
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
    assert (title, made, chromium.complaints()) == ("riffle", [], [])


@pytest.fixture(scope="module")
def server(build, tiny):
    with serve(build, tiny / "llama", "--alias", MARKUP, "--log-prompts", "--context", 4608) as server:
        yield server


def ask(browser, content=None):
    browser.wait_for("#status", "Ready")
    browser.drop(f"{MARKUP}.txt", content or DOCUMENT.encode())
    browser.wait_for("#attachments", "characters")
    browser.execute_script("keep.value = '0.1'")
    browser.say(QUESTION)


def marks(browser, turn=".turn"):
    return [text.strip() for text in browser.texts(f"{turn} mark")]


def paths(server):
    return {path["name"]: (path["state"], path["why"]) for path in server.get(STATE)["paths"]}


def test_the_page_is_strict_and_loads_nothing_from_elsewhere(server):
    page = server.request("/")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert set(re.findall(r" ([^ ;]+)(?=;|$)", policy)) == {"'none'", "'self'", "'script'"}
    for link in re.findall(r'(?:src|href)="([^"#]+)"', page.text):
        assert server.request(f"/{link}").headers["X-Content-Type-Options"] == "nosniff"
    assert server.request("/dashboard/nothing.js").status == 404
    assert "/v1/chat/completions" in server.post("/v1", {}, 404)["error"]["message"]


@pytest.mark.parametrize("headers", [{"Origin": "https://other.example"}, {"Host": "rebound.example"}])
def test_other_sites_are_kept_out(server, headers):
    assert server.request(STATE, None, headers).status == 403
    assert server.request("/dashboard/ask", {}, headers).status == 403


def test_prompts_and_errors_that_quote_them_are_withheld(build, tiny):
    with serve(build, tiny / "llama") as server:
        server.chat("my secret", max_tokens=1, n=2)
        server.post("/v1/messages", b'{"messages": secret}', 400)
        server.post("/v1/compress", {"document": "A secret.", "question": "Which secret?"})
        state = server.request(STATE)
    assert "secret" not in state.text
    assert [request["stage"] for request in state.json["requests"]] == ["done", "failed", "done", "done"]


def test_the_log_is_bounded_and_keeps_what_still_runs(build):
    with Upstream() as upstream, front(build, upstream) as server:
        upstream.script.append(lambda call: (call.stream(chunk({"content": "A"}), chunk()), call.await_hang_up()))
        with server.open("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi."}], "stream": True}):
            wait_until(lambda: [request["stage"] for request in server.get(STATE)["requests"]] == ["writing"])
            for _ in range(110):
                server.post("/v1/messages", {}, 400)
            assert [request["id"] for request in server.get(STATE)["requests"]] == [*range(111, 12, -1), 1]
        wait_until(lambda: server.get(STATE)["requests"][-1]["stage"] == "cancelled")


def test_each_path_that_is_out_of_use_says_why(build, tiny, tmp_path):
    (tmp_path / "file").touch()
    flags = "--device", "cpu", "--compress", "off", "--prefill-fp8", "--reranker", tmp_path / "absent"
    flags += "--draft-head", tmp_path / "absent"
    with serve(build, tiny / "llama", *flags, "--cache-dir", tmp_path / "file" / "cache") as server:
        server.chat(DOCUMENT[:600], max_tokens=1)
        server.wait_for_log("will not survive a restart")
        wait_until(lambda: paths(server)["Disk cache"][0] == "failed")
        found = paths(server)
        models = {model["role"]: model["is_down"] for model in server.get(STATE)["models"]}
    assert models == {"answers": False, "draft head": True, "reranker": True}
    for name, state, words in [
        ("GPU", "off", "--device cpu"),
        ("Compression", "off", "--compress off"),
        ("Scoring by drafter", "off", "--drafter none"),
        ("Scoring by reranker", "failed", "absent"),
        ("8-bit prefill", "failed", "GPU"),
    ]:
        assert found[name][0] == state and words in found[name][1]


def test_a_signal_that_does_not_pay_is_idle(build, tiny, reranker, tmp_path, monkeypatch):
    """Beside a tiny model's prefill, a real reranker is slow. Naming a drafter would make it run all the same."""
    monkeypatch.delitem(DEFAULTS, "--drafter")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with serve(build, tiny / "llama", "--reranker", reranker, "--device", "cpu") as server:
        assert paths(server)["Scoring by reranker"][0] == "on"
        report = server.chat(f"{DOCUMENT}\n\nWhere is it?", max_tokens=1, riffle={"compress": "on"})["riffle"]
        assert report["signals"] == ["words"] and paths(server)["Scoring by reranker"][0] == "idle"


def test_no_password_of_a_peer_is_shown(build):
    with dead_url() as url:
        private = url.replace("//", "//user:hunter2@")
        with front(build, private, flags=("--drafter", private)) as server:
            state = server.request(STATE)
    assert "hunter2" not in state.text
    assert [(model["name"], model["is_down"]) for model in state.json["models"]] == [(url, True), (url, False)]


def test_a_short_prompt_is_kept_whole(server):
    body = {"messages": [{"role": "user", "content": "Héllo."}], "max_tokens": 2}
    with server.open("/dashboard/ask", body) as connection:
        events = list(read_events(connection.getresponse()))
    assert events[1] == {"type": "kept", "spans": [[0, 7]]} and events[-1]["report"]["path"] == "full"


def test_tokens_are_counted_as_they_come(server):
    bias = {server.post("/tokenize", {"content": "a"})["tokens"][0]: 100}
    body = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 9, "logit_bias": bias, "stop": "aab"}
    events = server.stream("/dashboard/ask", body)
    counts = [event["reply_tokens"] for event in events if event["type"] == "text"]
    assert counts == [*range(3, 10), 9]  # two letters are held back, since they may begin the stop string
    assert events[0]["prompt_tokens"] == events[-1]["report"]["prompt_tokens"]


def test_the_spans_are_what_is_served_of_any_document(build):
    words = ["ferry", "mill", "café", "日本語", "📦", "<b>", "pier.", "noon.\n", "river.\n\n", "\r\n", "\t"]
    with Upstream() as upstream, front(build, upstream) as server:
        for seed in range(20):
            chance = random.Random(seed)
            text = " ".join(chance.choices(words, k=chance.randint(1, 3000))) + "\n\nWhere is the mill?"
            wish = {"compress": "on", "keep": chance.uniform(0.01, 1)}
            events = server.stream("/dashboard/ask", {"messages": [{"role": "user", "content": text}], "riffle": wish})
            kept = "".join(text.encode()[start:end].decode() for start, end in events[1]["spans"])
            served = upstream.last["messages"][0]["content"].replace("[...]", "")
            assert "".join(kept.split()) == "".join(served.split()), seed


def test_the_log_draws_each_request_and_text_stays_text(browser, server):
    browser.get(f"{server.url}/#server")
    browser.wait_for("#summary", MARKUP)
    message = f"{DOCUMENT}\n\n{QUESTION}"
    for _ in range(2):
        report = server.chat(message, max_tokens=3, riffle={"compress": "on", "keep": 0.2})["riffle"]
    browser.wait_for("#requests li:first-child", "Served as it was before")
    assert browser.texts("#requests blockquote")[0].endswith(QUESTION)
    sent, cached, kept = report["prompt_tokens"], report["cached_tokens"], report["prefilled_tokens"]
    row = "#requests li:first-child figure:first-child"
    assert browser.texts(f"{row} b") == [f"{n:,}" for n in (cached, kept, sent - cached - kept)]
    share = browser.find(f"{row} span.cached").rect["width"] / browser.find(f"{row} .bar").rect["width"]
    assert share == pytest.approx(cached / sent, abs=0.02)

    server.chat([{"role": "user", "content": "Hi."}], 400, riffle={MARKUP[:12]: 1})
    browser.wait_for("#requests li:first-child", MARKUP[:12])
    for width in (320, 700, 1280):
        browser.emulate(width, 900, "dark")
        assert browser.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")


def test_the_chat_answers_from_excerpts_and_from_the_whole_text(browser, build, tiny):
    with serve(build, tiny / "llama") as server:
        browser.get(server.url)
        browser.wait_for("#status", "Ready")
        browser.drop("scan.pdf", b"%PDF-1.7")
        browser.wait_for("#chat-problem", "“scan.pdf” is a PDF")
        limit = """const real = fetch;
            fetch = (url, how) => real(url, {...how, body: how.body?.replace("{", arguments[0])})"""
        browser.execute_script(limit, '{"max_tokens": 4,')  # a random model never stops
        ask(browser, DOCUMENT.encode("utf-16"))
        browser.wait_for(".whole")
        assert NEEDLE in browser.wait_for("mark", "marzipan")
        browser.find(".whole").click()
        browser.wait_for(".comparison")
        assert browser.texts("article > h2") == ["From excerpts", "From the whole text"]
        assert all(" tokens in · 4 out" in line for line in browser.texts(".counts"))
        second, first = (request["report"] for request in server.get(STATE)["requests"])
    assert first["prefilled_tokens"] < first["prompt_tokens"] / 4
    assert second["prefilled_tokens"] + second["cached_tokens"] == first["prompt_tokens"]


def test_a_file_gives_the_same_text_however_it_was_saved(browser, build):
    text = "The café opens at noon.\nIt closes — in winter — at four."
    encodings = "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
    files = {encoding: text.encode(encoding) for encoding in encodings}
    files |= {"crlf": (text + "\n").replace("\n", "\r\n").encode(), "a.pdf": pdf(text.splitlines())}
    with Upstream() as upstream, front(build, upstream) as server:
        browser.get(server.url)
        browser.wait_for("#status", "Ready")
        browser.drop("half.pdf", pdf(["Text."], []))
        browser.wait_for("#attachments", "“half.pdf” has no text on page 2")
        browser.find("#attachments button").click()
        for name, content in files.items():
            browser.drop(name, content)
        browser.drop("letter.docx", b"PK\3\4\x14\0\6\0\x08\0\0\0" + bytes(range(256)))
        browser.wait_for("#chat-problem", "“letter.docx” is an office document")
        browser.wait_for("#send:enabled")
        browser.find("#message").send_keys("When?\n")
        browser.wait_for(".retry")
    assert upstream.last["messages"][0]["content"] == "".join(f"==> {n} <==\n{text}\n\n" for n in files) + "When?"


def test_in_front_of_an_upstream_the_highlight_is_what_it_was_sent(browser, build):
    pages = {"/v1/models": {"data": [{"id": "big"}, {"id": MARKUP}]}}
    with Upstream(pages) as upstream, front(build, upstream) as server:
        upstream.script.append(lambda call: call.send(whole({"content": "<b>Hi</b>"})))
        browser.get(server.url)
        wait_until(lambda: browser.execute_script("return model.length") == 2)
        browser.execute_script("model.selectedIndex = 1")
        ask(browser)
        browser.wait_for(".whole")
        assert browser.texts(".reply-text") == ["<b>Hi</b>"] and upstream.last["model"] == MARKUP
        pieces = [piece.strip() for piece in upstream.last["messages"][0]["content"].split("[...]")]
        assert marks(browser) == list(filter(None, pieces))
        browser.find(".excerpts input").click()
        assert browser.execute_script("return document.querySelector('.kept-text').innerText") == ATTACHED

        browser.say("What does shelf 17 hold?")
        browser.wait_for(".turn + .turn .retry")
        browser.find(".turn + .turn .excerpts summary").click()
        browser.wait_for(".turn + .turn mark", "Shelf 17 ")
        sent = "".join(message["content"] for message in upstream.last["messages"])
        assert all(line in sent for mark in marks(browser, ".turn + .turn") for line in mark.splitlines())

        upstream.script.append(lambda call: call.send({"error": {"message": MARKUP}}, 400))
        browser.find(".turn + .turn .whole").click()
        browser.wait_for("#chat-problem", MARKUP)
        assert upstream.last["messages"][0]["content"] == ATTACHED and len(browser.texts(".reply-text")) == 2
    browser.wait_for("#status", "No connection")


def test_a_chat_is_stopped_retried_continued_reloaded_and_begun_again(browser, build):
    def history():
        return [message["content"] for message in upstream.last["messages"]]

    with Upstream() as upstream, front(build, upstream) as server:
        opening = chunk({"reasoning_content": "Hmm."}), chunk({"content": "Half"}), chunk({"content": " of"}), chunk()
        upstream.script += [
            lambda call: (call.stream(*opening), call.await_hang_up()),
            lambda call: call.send(whole({"content": "**One.**"})),
            lambda call: call.send({"error": {"message": "no"}}, 400),
        ]
        browser.get(server.url)
        browser.say("First?")
        browser.wait_for(".counts", "about 3 out")
        assert browser.texts(".reasoning summary") == ["Reasoning"] and not browser.texts(".reasoning p")
        browser.find("#stop").click()
        browser.wait_for(".warning", "Stopped")
        assert upstream.hung_up.wait(30) and browser.texts(".reply-text") == ["Half of"]
        browser.find(".retry").click()
        browser.wait_for(".reply-text strong", "One.")
        assert history() == ["First?"]

        browser.refresh()
        browser.say("Second?")
        browser.wait_for("#chat-problem")
        assert browser.texts(".question") == ["First?"]  # what failed is back in the composer
        browser.find("#message").send_keys("!\n")
        browser.wait_for(".turn + .turn .retry")
        assert history() == ["First?", "**One.**", "Second?!"]

        browser.find("#new-chat").click()
        browser.execute_script("thinking.value = 'off'")
        browser.say("Third?")
        browser.wait_for(".retry")
        assert history() == ["Third?"] and upstream.last["chat_template_kwargs"]["enable_thinking"] is False


RENDER = """const [texts, done] = arguments;
    import("./dashboard/markdown.js").then(({showMarkdown}) => done(texts.map((text) => {
        const grown = document.createElement("div"), fresh = document.createElement("div");
        for (let n = 0; n < Math.min(text.length, 200); n += 7) showMarkdown(grown, text.slice(0, n));
        showMarkdown(grown, text);
        showMarkdown(fresh, text);
        return grown.isEqualNode(fresh) ? fresh.innerHTML : "streaming made a difference";
    })), (error) => done(String(error)));"""
MARKDOWN = {
    "## A *b*\ntext\nmore": "<h2>A <em>b</em></h2><p>text\nmore</p>",
    "***a*** **b *c*** ~~d~~ `*e*`": "<p><em><strong>a</strong></em> <strong>b <em>c</em></strong> <del>d</del> "
    "<code>*e*</code></p>",
    "a_b_c, 2*3*4, 5 * 6, \\*x\\* **open": "<p>a_b_c, 2*3*4, 5 * 6, *x* **open</p>",
    "**Note:** a **注意：**是": "<p><strong>Note:</strong> a <strong>注意：</strong>是</p>",  # noqa: RUF001
    "3. a\n   - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "42.": "<p>42.</p>",
    "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
    "a|b\n-|-:\n1|`x\\|y`": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead><tbody><tr><td>1</td><td><code>x|y"
    "</code></td></tr></tbody></table></div>",
    "```c\n# <a>\n\n\tb": '<div><div><span>c</span><button type="button">Copy</button></div>'
    "<pre><code># &lt;a&gt;\n\n\tb</code></pre></div>",
    "[a](https://a.example/b_(c)) https://d.example.": '<p><a href="https://a.example/b_(c)">a</a> '
    '<a href="https://d.example">https://d.example</a>.</p>',
    "![a](https://a.example/b.png)": '<p><a href="https://a.example/b.png">a</a></p>',
    "[a](javascript:b()) [c](/d)": "<p><span>a (javascript:b())</span> <span>c (/d)</span></p>",
}


def test_markdown_is_rendered(browser, server):
    browser.get(server.url)
    found = browser.execute_async_script(RENDER, list(MARKDOWN))
    assert [re.sub(r' (class|title|target|rel)="[^"]*"', "", html) for html in found] == list(MARKDOWN.values())


def test_no_markdown_makes_other_markup_or_loses_words(browser, server):
    marks = [*'*_`[]()<>|#!\\\n\n"', "**", "\n- ", "\n1. ", "\n> ", "\n```\n", "\n|-|-|\n", "](", "  ", MARKUP]
    marks += ["[a](javascript:b)", "![a](https://a.example/b)", "<data:a>", " word "]
    chance = random.Random(0)
    texts = ["".join(chance.choices(marks, k=chance.randint(1, 60))).replace('"', "'") for _ in range(300)]
    texts += [unit * 20000 + " word" for unit in ("> ", "- ", "[", "*a ", "`a", "[a](", "*", "_a_ ")]
    browser.get(server.url)
    for text, html in zip(texts, browser.execute_async_script(RENDER, texts), strict=True):
        allowed = r"p|h[1-6r]|[uo]l|li|blockquote|div|span|pre|code|button|t(able|head|body|[rhd])|a|em|strong"
        assert all(re.fullmatch(allowed, tag) for tag in re.findall(r"<(\w+)", html))
        assert all(href.startswith("https://") for href in re.findall(r'href="([^"]*)', html))
        assert html.count("word") == text.count("word") or "```" in text, text[:300]


def test_a_scoring_server_shows_what_it_keeps_to_one_who_has_the_key(browser, build):
    with serve(build, "none", "--api-key", "clé", "--log-prompts") as server:
        key = {"x-api-key": "clé".encode()}
        server.request("/v1/compress", {"document": "Text.", "question": "Whose secret?"}, key)
        assert server.request(STATE).status == server.request("/dashboard/ask", {}).status == 401

        browser.get(f"http://riffle.internal:{server.port}/")
        browser.wait_for("#key-form")
        browser.find("#key").send_keys("wrong\n")
        browser.wait_for("#key-problem")
        assert "secret" not in browser.page_source
        browser.find("#key").send_keys("clé\n")
        browser.find("[href='#server']").click()
        browser.wait_for("#requests", "Whose secret?")

        browser.refresh()
        ask(browser)
        assert NEEDLE in browser.wait_for("mark", "marzipan") and not browser.texts(".whole")
        browser.find("#lock").click()
        browser.wait_for("#key-form")
        assert "secret" not in browser.page_source and "marzipan" not in browser.page_source


def test_the_page_waits_for_a_model_that_is_loading(browser, build, tiny, tmp_path):
    os.mkfifo(pipe := tmp_path / "template")
    with serve(build, tiny / "llama", "--chat-template-file", pipe, ready=False) as server:
        browser.get(server.url)
        browser.wait_for("#trouble", "is loading")
        pipe.write_text("{{ messages[0].content }}")
        browser.wait_for("#status", "Ready")


def test_draft_acceptance_agrees_everywhere(browser, build, tiny):
    with serve(build, tiny / "llama", "--speculate", "lookup", "--draft-width", 3) as server:
        reply = server.complete("a" * 40, max_tokens=40, ignore_eos=True, logit_bias={"97": 100})
        tally = reply["riffle"]["speculation"]["lookup"]
        methods = server.get("/props")["riffle"]["speculation"]
        assert tally["accepted"] > 0 and methods["lookup"] == tally | {"why_not": None}
        assert "--speculate" in methods["draft"]["why_not"]
        for name, n_tokens in tally.items():
            assert server.metric(f'riffle_{name}_tokens_total{{method="lookup"}}') == n_tokens
        browser.get(f"{server.url}/#server")
        for place in ("#methods", "#requests"):
            browser.wait_for(place, f"{tally['accepted']} of {tally['drafted']} drafted tokens accepted")
        browser.wait_for("#methods", methods["draft"]["why_not"])


def test_an_image_is_shown_and_sent_with_its_turn(browser, build):
    file = png(120, 40)
    with Upstream() as upstream, front(build, upstream) as server:
        browser.get(server.url)
        browser.wait_for("#send")
        browser.drop("cut.png", file[:99])
        browser.wait_for("#chat-problem", "“cut.png” is a PNG file that cannot be read")
        browser.drop(MARKUP, file)
        browser.wait_for("#attachments", f"{MARKUP}120 × 40")
        wait_until(lambda: browser.find("#attachments canvas").get_attribute("height") == "96")
        for question in "What is this?", "Why?":
            browser.say(question)
            wait_until(lambda question=question: upstream.calls and question in str(upstream.last["messages"][-1]))
            browser.wait_for(".turn:last-child .actions")
            assert upstream.last["messages"][0] == message("user", file, "What is this?")
        browser.get("about:blank")
        browser.back()
        browser.wait_for(".turn .chip", "120 × 40")
