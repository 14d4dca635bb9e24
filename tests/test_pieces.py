"""A text that is longer than the context, and all of which is needed, is read in pieces.

A mock upstream plays a model that takes perfect notes. Tiny and real models check the local engine.
"""

import json
import random
import re

import pytest
from mock_upstream import Upstream, chunk, count_tokens, front, whole
from serving import serve, wait_until
from test_plan import TOOLS, document, paste, then, user

CHAT = "/v1/chat/completions"
CONTEXT = 2000
FINAL = "The final answer."


def tagged(tag, call):
    content = call.body["messages"][-1]["content"]
    found = re.search(f"<{tag}>\n(.*?)\n</{tag}>", content if isinstance(content, str) else "", re.DOTALL)
    return found and found[1]


def is_note(call):
    return tagged("request", call) is not None


def say(call, text, finish="stop", **delta):
    n_prompt = count_tokens(call.body)
    usage = {"prompt_tokens": n_prompt, "completion_tokens": len(text) // 4, "total_tokens": n_prompt + len(text) // 4}
    if not call.body.get("stream"):
        return call.send(whole({"content": text}, finish, usage=usage))
    return call.stream(chunk({"content": text} | delta), chunk(finish=finish, usage=usage), "[DONE]")


def model(take_note, max_note_bytes=10**6):
    """Answers a piece or a group of notes with `take_note` of its text, and anything else with FINAL."""

    def respond(call):
        if not is_note(call):
            return say(call, FINAL)
        note = take_note(tagged("part", call) or tagged("notes", call))
        return say(call, note[:max_note_bytes], "length" if len(note) > max_note_bytes else "stop")

    return respond


def table(n_rows):
    rows = [f"item{i},{'north' if i % 7 else 'south'},{i * 37 % 1000}" for i in range(n_rows)]
    return "==> stock.csv <==\nname,region,price\n" + "\n".join(rows), rows


def pieces_of(upstream):
    return [tagged("part", call) for call in upstream.calls if tagged("part", call)]


@pytest.fixture(scope="module")
def pair(build):
    with Upstream() as upstream, front(build, upstream, flags=("--context", CONTEXT)) as server:
        yield upstream, server


@pytest.fixture
def upstream(pair):
    pair[0].calls.clear()
    pair[0].script.clear()
    pair[0].usual = model(lambda text: "A note.")
    return pair[0]


@pytest.fixture
def server(pair):
    return pair[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_summary_covers_every_paragraph_once(upstream, server, seed):
    text = document(seed, random.Random(seed).randrange(40, 200))
    form = ["{}\n\nSummarise this.", "Summarise this.\n\n{}"][seed % 2]
    upstream.usual = model(lambda piece: f"note{len(upstream.calls)}")
    reply = server.chat([{"role": "system", "content": "Be kind."}, user(form.format(text))], model="big")

    pieces, report = pieces_of(upstream), reply["riffle"]
    assert [paragraph for piece in pieces for paragraph in piece.strip().split("\n\n")] == text.split("\n\n")
    for call in upstream.calls[:-1]:
        assert tagged("request", call) == "Summarise this." and call.body["messages"][0]["content"] == "Be kind."
        assert call.body["chat_template_kwargs"] == {"enable_thinking": False} and call.body["model"] == "big"
    assert re.findall(r"note\d+", tagged("notes", upstream.calls[-1])) == [f"note{i + 1}" for i in range(len(pieces))]
    assert reply["choices"][0]["message"]["content"] == FINAL
    assert (report["path"], report["pieces"]) == ("pieces", len(pieces)) and f"{len(pieces)} pieces" in report["reason"]
    assert report["prefilled_tokens"] == sum(count_tokens(call.body) for call in upstream.calls)
    assert reply["usage"]["prompt_tokens"] == report["prompt_tokens"] > CONTEXT


@pytest.mark.parametrize("question", ["How many rows are in the south?", "Quel article coûte le plus cher ?"])
def test_each_row_is_read_once_under_its_header(upstream, server, question):
    text, rows = table(900)
    assert server.chat(f"{text}\n\n{question}")["riffle"]["path"] == "pieces"
    pieces = [piece.split("\n") for piece in pieces_of(upstream)]
    assert all(piece[:2] == ["==> stock.csv <==", "name,region,price"] for piece in pieces)
    assert [row for piece in pieces for row in piece[2:]] == rows
    assert {tagged("request", call) for call in upstream.calls[:-1]} == {question}
    assert "item" not in upstream.last["messages"][0]["content"].replace("items", "")


@pytest.mark.parametrize("max_note_bytes", [10**6, 60, 20])
def test_a_list_loses_nothing_to_a_note_that_is_cut_short(upstream, server, max_note_bytes):
    text, _ = table(600)
    wanted = [f"item{i}" for i in range(0, 200, 7)]
    upstream.usual = model(
        lambda piece: "\n".join(name for name in re.findall(r"item\d+", piece) if name in wanted) or "NONE",
        max_note_bytes,
    )
    server.chat(f"{text}\n\nList every item in the south.", max_tokens=100)
    notes = tagged("notes", upstream.calls[-1])
    assert set(wanted) <= set(re.findall(r"item\d+", notes)) and "NONE" not in notes


@pytest.mark.parametrize(
    "request_text, task", [("What is going on?", "Summarise this part from"), ("Bu metni özetle.", "Write down")]
)
def test_a_request_that_names_nothing_is_read_in_pieces(upstream, server, request_text, task):
    reply = server.chat([user(f"{document(0, 80)}\n\n{request_text}")])
    assert reply["riffle"]["path"] == "pieces"
    for call in upstream.calls[:-1]:
        assert tagged("request", call) == request_text and task in call.body["messages"][-1]["content"]


def test_notes_are_merged_until_they_fit(upstream, server):
    def take_note(text):
        marks = re.findall(r"mark\d+", text) or [f"mark{len(upstream.calls)}"]
        return " ".join(marks) + " and so on" * 80

    upstream.usual = model(take_note)
    report = server.chat(paste(1, "Summarise this.", 400))["riffle"]
    assert re.search("merged in [2-9] rounds", report["reason"])
    marks = re.findall(r"mark\d+", tagged("notes", upstream.calls[-1]))
    assert marks == [f"mark{i + 1}" for i in range(report["pieces"])]


def test_findings_that_cannot_fit_are_an_overflow(upstream, server):
    upstream.usual = model(lambda piece: piece)
    error = server.chat(f"{table(900)[0]}\n\nList every item.", 400)["error"]
    assert error["code"] == "context_length_exceeded" and "notes" in error["message"]


def test_only_the_final_pass_has_the_requests_settings(upstream, server):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    settings = {"temperature": 0.7, "stop": ["."], "max_tokens": 33, "response_format": {"type": "json_object"}, "x": 1}
    content = [picture, {"type": "text", "text": paste(2, "Summarise this.", 60)[0]["content"]}]
    server.chat([user(content)], **settings)
    assert settings.items() <= upstream.last.items() and upstream.last["messages"][0]["content"][0] == picture
    for call in upstream.calls[:-1]:
        assert all(call.body.get(key) != value for key, value in settings.items())


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_every_api_gets_only_the_final_reply_and_counts_one_request(upstream, server, path, stream):
    messages = paste(3, "Summarise this.", 60)
    body = {"input": messages} if path == "/v1/responses" else {"messages": messages, "max_tokens": 50}
    names = "riffle_requests_total", "riffle_requests_failed_total", "riffle_sent_tokens_total"
    before = [server.metric(name) for name in names]
    text = json.dumps(server.stream(path, body) if stream else server.post(path, body))
    assert FINAL in text and "A note" not in text and '"path": "pieces"' in text and '"path": "full"' not in text
    n_sent = int(re.search(r'"backend": "upstream", "prompt_tokens": (\d+)', text)[1])
    assert [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [1, 0, n_sent]


def test_a_follow_up_reads_the_document_again_and_keeps_the_history(upstream, server):
    first = paste(4, "Summarise this.", 60)
    server.chat(first)
    pieces = pieces_of(upstream)
    upstream.calls.clear()
    server.chat(then(first, "List every building."))
    assert pieces_of(upstream)[:-1] == pieces[:-1]  # so a prefix cache serves them
    assert tagged("request", upstream.calls[0]).startswith("List every building.")
    assert [message["role"] for message in upstream.last["messages"]] == ["user", "assistant", "user"]
    assert server.chat(then(first, "When was the harbour wall repaired?"))["riffle"]["path"] == "compressed"


def test_a_long_conversation_is_summarised_from_all_its_turns(upstream, server):
    messages = []
    for i in range(200):
        messages += [user(f"Tell me about topic{i}, please."), {"role": "assistant", "content": f"It is fact{i}."}]
    server.chat([*messages, user("Summarise our conversation.")])
    read = "".join(pieces_of(upstream)) + json.dumps(upstream.last)
    assert re.findall(r"(?:topic|fact)\d+", read) == [f"{word}{i}" for i in range(200) for word in ("topic", "fact")]
    assert len(upstream.last["messages"]) <= 3


@pytest.mark.parametrize(
    "question, fields",
    [
        ("Summarise this.", {"tools": TOOLS}),
        ("Summarise this.", {"riffle": {"compress": "off"}}),
        ("Translate this into French.", {}),
        ("Proofread this.", {}),
        ("Korrigiere bitte diesen Text.", {}),
    ],
)
def test_these_keep_the_overflow_error(upstream, server, question, fields):
    assert server.chat(paste(5, question, 60), 400, **fields)["error"]["code"] == "context_length_exceeded"
    assert not upstream.calls


def test_a_model_that_always_thinks_gets_room_for_it(upstream, server):
    def think(call):
        if not is_note(call):
            return say(call, FINAL)
        has_room = call.body["max_tokens"] > CONTEXT / 4
        return say(call, "A note." * has_room, "stop" if has_room else "length", reasoning_content="Hmm.")

    upstream.usual = think
    report = server.chat(paste(6, "Summarise this.", 60))["riffle"]
    assert tagged("notes", upstream.calls[-1]).count("A note.") == report["pieces"]


def test_a_piece_that_fails_fails_the_request(upstream, server):
    upstream.script += [upstream.usual, lambda call: call.send({"error": {"message": "no credit"}}, 402)]
    before = server.metric("riffle_requests_failed_total")
    assert "no credit" in server.chat(paste(7, "Summarise this.", 90), 402)["error"]["message"]
    assert len(upstream.calls) == 2 and server.metric("riffle_requests_failed_total") == before + 1


def test_hanging_up_stops_the_pieces(upstream, server):
    upstream.script += [upstream.usual, lambda call: call.await_hang_up()]
    with server.open(CHAT, {"messages": paste(8, "Summarise this.", 90)}):
        wait_until(lambda: len(upstream.calls) == 2)
    assert upstream.hung_up.wait(30)
    wait_until(lambda: server.metric("llamacpp:requests_processing") == 0)
    assert len(upstream.calls) == 2


@pytest.mark.parametrize("wording", ["This model's maximum context length is 1000 tokens.", "Too much."])
def test_a_context_that_only_an_error_shows(build, wording):
    def strict(call):
        if count_tokens(call.body) > 1000:
            return call.send({"error": {"message": wording, "code": "context_length_exceeded"}}, 400)
        read.append(tagged("part", call) or "")
        return model(lambda piece: "A note.")(call)

    read = []
    with Upstream() as upstream, front(build, upstream) as server:
        upstream.usual = strict
        assert server.chat(paste(9, "Summarise this.", 60), max_tokens=50)["riffle"]["path"] == "pieces"
    assert " ".join(read).split() == document(9, 60).split()


def test_a_local_model_reads_in_pieces_within_one_place_in_the_queue(build, tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    fields = {"max_tokens": 200, "json_schema": schema | {"additionalProperties": False}}
    with serve(build, tiny / "llama", "--context", 1500, "--parallel", 1, "--queue", 0) as server:
        reply = server.chat(paste(10, "Summarise this.", 12), **fields)
        assert reply["riffle"]["pieces"] > 1 and reply["riffle"]["prefilled_tokens"] > reply["usage"]["prompt_tokens"]
        assert "ok" in json.loads(reply["choices"][0]["message"]["content"])
        assert (server.metric("riffle_requests_total"), server.metric("riffle_requests_failed_total")) == (1, 0)
