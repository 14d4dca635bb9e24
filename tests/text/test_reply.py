"""The reply parser: what each kind of reply comes to, and that the cuts between tokens never matter."""

import itertools
import json
import random

import pytest
from text_support import CALL_FORMATS, trained_driver

PROPERTIES = {
    "text": {"type": "string"},
    "n": {"type": "integer"},
    "on": {"type": "boolean"},
    "list": {"$ref": "#/$defs/List"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"List": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": PARAMETERS}}]
TOOLS += [{"type": "function", "function": {"name": name}} for name in ("b", "look")]
JSON = {"calls": "hermes", "tools": TOOLS}
XML = {"calls": "qwen-xml", "tools": TOOLS}
BARE = {"calls": "bare-json", "tools": TOOLS}
LIST = {"calls": "json-list", "tools": TOOLS}
RESPONSE = {"reasoning": "possible", "reasoning_format": "think-response"}

GEMMA = {"calls": "gemma", "tools": TOOLS, "reasoning": "possible", "reasoning_format": "gemma"}
HARMONY = {"calls": "harmony", "tools": TOOLS, "reasoning": "possible", "reasoning_format": "harmony"}
ATEM = {"calls": "atem", "tools": TOOLS, "reasoning": "possible", "reasoning_format": "atem"}
MISTRAL = {"calls": "mistral", "tools": TOOLS, "reasoning": "possible", "reasoning_format": "mistral"}
GLM = {"calls": "glm", "tools": TOOLS}
THINKING = {"reasoning": "open", **XML}


def joined(parts):
    """One entry for each run of a kind, and each call."""
    runs = itertools.groupby(enumerate(parts), lambda item: (item[1][0], item[1][0] == "call" and item[0]))
    return [(kind, "".join(text for _, (_, text) in run)) for (kind, _), run in runs]


@pytest.fixture(scope="module")
def ask(build, tmp_path_factory):
    with trained_driver(build, tmp_path_factory) as ask:
        yield ask


@pytest.fixture(scope="module")
def push(ask):
    def push(reply, max_piece=1, **rules):
        data = reply if isinstance(reply, bytes) else reply.encode()
        return ask("parse", bytes=list(data), max_piece=max_piece, **rules)

    return push


@pytest.fixture(scope="module")
def parse(push):
    def parse(reply, **rules):
        """Text as it is, reasoning in a list, and a call as (name, arguments)."""
        runs = joined(push(reply, **rules)["parts"])
        for max_piece in (3, 7, 10**6):
            assert joined(push(reply, max_piece, **rules)["parts"]) == runs, reply
        result = []
        for kind, text in runs:
            if kind == "arguments":
                result[-1] = (result[-1], text if rules.get("cut_short") else json.loads(text))
            else:
                result.append([text] if kind == "reasoning" else text)
        return result

    return parse


def json_call(arguments, name="edit"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml_call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=edit>\n{parameters}</function>\n</tool_call>"


CALL = json_call('{"n": 1}')
EDIT = ("edit", {"n": 1})
ITEM, NAME_LAST = '{"name": "edit", "arguments": {"n": 1}}', '{"arguments": {"n": 1}, "name": "edit"}'


@pytest.mark.parametrize(
    ("reply", "rules", "want"),
    [
        (f"\n <think>é😀</think>{CALL} ", {}, [f"\n <think>é😀</think>{CALL} "]),
        (b"a\xffb\xe4\xb8 \xef\xbf\xbd\xf0\x9f\x98", {}, ["ab \ufffd"]),
        ("a\n\nb\n</think>\n\n  c</think>", {"reasoning": "open"}, [["a\n\nb"], "  c</think>"]),
        ("<think>\na\n</think>\n\nb", {"reasoning": "possible"}, [["a"], "b"]),
        ("<think>\n\n</think>\n\nb", {"reasoning": "possible"}, ["b"]),
        (" a <think>", {"reasoning": "possible"}, [" a <think>"]),
        ("a</thi", {"reasoning": "open"}, [["a</thi"]]),
        ("one twó three", {"stops": ["three", "twó t", "x"]}, ["one "]),
        ("aaab", {"stops": ["aab"]}, ["a"]),
        ("a STO", {"stops": ["STOP", ""]}, ["a STO"]),
        (f"n</think>{CALL}a n", {"stops": ["n"], "reasoning": "open", **JSON}, [["n"], EDIT, "a "]),
        (f"Sure.\n\n{CALL}\n{json_call('{}', 'look')}\n", JSON, ["Sure.", EDIT, ("look", {})]),
        (f"{CALL}\n{CALL}", {"single_call": True, **JSON}, [EDIT]),
        (f"a\n{CALL}\nb \n", JSON, ["a", EDIT, "\nb"]),
        (json_call('{"text": "}</tool_call>\\"\\u00e9"}'), JSON, [("edit", {"text": '}</tool_call>"é'})]),
        (
            json_call('{"text": "a\nb\\d", "on": True, "list": [1,],}'),
            JSON,
            [("edit", {"text": "a\nb\\d", "on": True, "list": [1]})],
        ),
        ('<tool_call>{"arguments": {"n": 1}, "name": "edit"}</tool_call>', JSON, [EDIT]),
        ('<tool_call>[{"name": "edit", "arguments": "{\\"n\\": 1}"}, {"name": "b"}]', JSON, [EDIT, ("b", {})]),
        ('<tool_call>{"arguments": {"n": 0.30000000000000004}, "name": "edit"}', JSON, [("edit", {"n": 0.1 + 0.2})]),
        ('<tool_call>{"name": "edit", "arguments": {"n": 1', JSON, [EDIT]),
        (
            '<tool_call>{"name": "edit", "arguments": {"text": "a',
            {"cut_short": True, **JSON},
            [("edit", '{"text": "a')],
        ),
        ('<tool_call>{"name": "edit", "arguments": {"n": 1, oops} x', JSON, [EDIT, ", oops} x"]),
        ("a <tool_call> is a tag", JSON, ["a <tool_call> is a tag"]),
        ('a\n<tool_call>{"name": 1}</tool_call> b', JSON, ['a\n<tool_call>{"name": 1}</tool_call> b']),
        (json.dumps({"a": CALL}), {"schema": {}, **JSON}, [json.dumps({"a": CALL})]),
        ('{"name": "edit", "parameters": {"n": 1}}', BARE, [EDIT]),
        ('{"name": "other", "parameters": {}}', BARE, ['{"name": "other", "parameters": {}}']),
        (f"Sure.\n\n{xml_call(n=1)}\n{xml_call()}", XML, ["Sure.", EDIT, ("edit", {})]),
        (xml_call(text='\n  "a"\t\n', note=""), XML, [("edit", {"text": '\n  "a"\t\n', "note": ""})]),
        (
            xml_call(text=12, n=" 12", on="True", list="[1]"),
            XML,
            [("edit", {"text": "12", "n": 12, "on": True, "list": [1]})],
        ),
        (xml_call(note="null", n="many", other="{}"), XML, [("edit", {"note": None, "n": "many", "other": {}})]),
        (xml_call(note=12, text="a\n</parameter>\nb"), XML, [("edit", {"note": "12", "text": "a\n</parameter>\nb"})]),
        ("<function=edit><parameter=n>1</parameter></function>", XML, [EDIT]),
        ("<tool_call>\n<function=edit>\n<parameter=n>\n1\n</function>\n</tool_call>", XML, [EDIT]),
        ("<tool_call>\n<function=edit>\nwait", XML, [("edit", {}), "wait"]),
        (f"<|tool_call|>[{ITEM}]", LIST, [EDIT]),
        (f"Sure. <|tool_call|>\n[\n  {ITEM},\n  {NAME_LAST},{ITEM}\n]\n", LIST, ["Sure.", EDIT, EDIT, EDIT]),
        (f"<|tool_call|>[{NAME_LAST}, {ITEM}] Done.", LIST, [EDIT, EDIT, "Done."]),
        (f"<|tool_call|>{ITEM}<|tool_call|>{NAME_LAST}", LIST, [EDIT, EDIT]),
        (f"<tool_call>[{ITEM}, {ITEM}]</tool_call>", LIST, [EDIT, EDIT]),
        (f"[{ITEM}]", LIST, [EDIT]),
        (f'<|tool_call|>[{{"type": "function", "function": {ITEM}}}]', LIST, [EDIT]),
        ('<|tool_call|>[{"arguments": {"text": "]}\\""}, "name": "edit"}]', LIST, [("edit", {"text": ']}"'})]),
        (f"<|tool_call|>[{ITEM}, {ITEM}]", {"single_call": True, **LIST}, [EDIT]),
        (f'<|tool_call|>[{ITEM}, {{"name": "ed', LIST, [EDIT, ', {"name": "ed']),
        ("<|tool_call|>[1, 2] no", LIST, ["<|tool_call|>[1, 2] no"]),
        ("<think>a</think><response>b</response>", RESPONSE, [["a"], "b"]),
        ("<think>a\n</think>\n\n<response>\nb </response> c\n</response>\n", RESPONSE, [["a"], "b </response> c"]),
        ("<response>b</response>", RESPONSE, ["b"]),
        ("<think>a</think>b <response>", RESPONSE, [["a"], "b <response>"]),
        ("<response>b</response>", {"reasoning": "possible"}, ["<response>b</response>"]),
    ],
)
def test_replies(parse, reply, rules, want):
    assert parse(reply, **rules) == want


Q, NEXT, ANALYSIS = '<|"|>', "<|start|>assistant", "<|channel|>analysis<|message|>"
XML_CALL = xml_call(n=1)


def atem_call(**values):
    parameters = "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in values.items())
    invoke = f'<atem:invoke name="edit">\n{parameters}</atem:invoke>'
    return f" to=edit<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"


FAMILY_REPLIES = [
    ("<|channel>thought\nHm.\n<channel|>Yes.", GEMMA, [["Hm."], "Yes."]),
    ("<|turn>model\n<|channel>thought\n<channel|>Yes.", GEMMA, ["Yes."]),
    ("a<|tool_call>call:edit{n:1}<tool_call|><|tool_call>call:b{}<tool_call|>", GEMMA, ["a", EDIT, ("b", {})]),
    (
        f'<|tool_call>call:edit{{list:[{{k é:{Q}{Q}}},None], {Q}on{Q}:true,text:{Q}"a\\n,\n}}{Q},"x":"y"}}<tool_call|>',
        GEMMA,
        [("edit", {"list": [{"k é": ""}, None], "on": True, "text": '"a\\n,\n}', "x": "y"})],
    ),
    (f"<|tool_call>call:edit{{text:{Q}open", GEMMA, [("edit", {"text": "open"})]),
    (f"{ANALYSIS}Hm.\n<|end|>{NEXT}<|channel|>final<|message|>\nYes.", HARMONY, [["Hm.\n"], "\nYes."]),
    (
        f"{ANALYSIS}Hm.<|end|>{NEXT}<|channel|>commentary<|message|>On it.<|end|>"
        f'{NEXT}<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{{"n":1}}',
        HARMONY,
        [["Hm."], "On it.", EDIT],
    ),
    (' to=functions.edit<|channel|>commentary json<|message|>{"n": 1}', HARMONY, [EDIT]),
    ("<|channel|>analysis to=functions.b<|message|>", HARMONY, [("b", {})]),
    ("<|channel|>commentary to=functions.other<|message|>{}", HARMONY, ["{}"]),
    ('<|channel|>final <|constrain|>json<|message|>"<|end|>"', {"schema": {}, **HARMONY}, ['"<|end|>"']),
    (f"{ANALYSIS}Hm.<|end|>{NEXT}<|channel|>fin", {"cut_short": True, **HARMONY}, [["Hm."]]),
    ("<|channel|>final<|message|>Use <|end|> or <|start|>.<|end|>", HARMONY, ["Use <|end|> or <|start|>."]),
    ("No header.", HARMONY, ["No header."]),
    (f" to=self<|message|>Hm.<|eom|>{NEXT} to=user<|message|>Yes.", ATEM, [["Hm."], "Yes."]),
    (
        atem_call(text=" 1\n", list="[1]") + f"<|eom|>{NEXT}" + atem_call(n=1),
        ATEM,
        [("edit", {"text": " 1\n", "list": [1]}), EDIT],
    ),
    ('[THINK]Hm.\n[/THINK]a [TOOL_CALLS]edit[ARGS]{"n": 1}', MISTRAL, [["Hm.\n"], "a ", EDIT]),
    ('[TOOL_CALLS]edit[CALL_ID]abc123XYZ[ARGS]{"n": 1}[TOOL_CALLS]b{}', MISTRAL, [EDIT, ("b", {})]),
    (f'[TOOL_CALLS][{ITEM[:-1]}, "id": "abcdefghi"}}, {NAME_LAST}]', MISTRAL, [EDIT, EDIT]),
    ("<tool_call>edit\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", GLM, [EDIT]),
]

STRAY_REPLIES = [
    # A call inside the reasoning counts only if the reasoning is never closed.
    (f"I need it.\n\n{XML_CALL}", THINKING, [["I need it."], EDIT]),
    (f"<think>So:{CALL}\n{CALL}", {"reasoning": "possible", **JSON}, [["So:"], EDIT, EDIT]),
    (f"Maybe {XML_CALL}? No.\n</think>\n\nHi.", THINKING, [[f"Maybe {XML_CALL}? No."], "Hi."]),
    (f"Draft: {xml_call(n=2)}</think>{XML_CALL}", THINKING, [[f"Draft: {xml_call(n=2)}"], EDIT]),
    (f"Like\n```\n{xml_call(n=2)}\n```\n{XML_CALL}", THINKING, [[f"Like\n```\n{xml_call(n=2)}\n```"], EDIT]),
    (f"So {XML_CALL}", {"cut_short": True, **THINKING}, [[f"So {XML_CALL}"]]),
    ("<|channel>thought\nSo<|tool_call>call:edit{n:1}<tool_call|>", GEMMA, [["So"], EDIT]),
    ('[THINK]So[TOOL_CALLS]edit[ARGS]{"n": 1}', MISTRAL, [["So"], EDIT]),
    # A value is written as in Python.
    (
        xml_call(list=["it's", 'a"b', "'\"\n", {"k": None}]),
        XML,
        [("edit", {"list": ["it's", 'a"b', "'\"\n", {"k": None}]})],
    ),
    (xml_call(list="['a'] b", text="['a']"), XML, [("edit", {"list": "['a'] b", "text": "['a']"})]),
    # A tag is missing.
    ("First this.\n\n" + XML_CALL.removeprefix("<tool_call>\n"), XML, ["First this.", EDIT]),
    (f"First this.\n{ITEM}\n</tool_call>", JSON, ["First this.", EDIT]),
    (xml_call(text="a", n=1).replace("</parameter>\n", "", 1), XML, [("edit", {"text": "a", "n": 1})]),
    (xml_call(text="a", n=1).replace("</parameter>\n", "") * 2, XML, [("edit", {"text": "a", "n": 1})] * 2),
    (atem_call(text="a", n=1).replace("</atem:parameter>", ""), ATEM, [("edit", {"text": "a", "n": 1})]),
    (
        xml_call(n=1, text="<parameter=n>\n<parameter=x>"),
        XML,
        [("edit", {"n": 1, "text": "<parameter=n>\n<parameter=x>"})],
    ),
    (xml_call(text="a\n<parameter=n>"), {"must_call": True, **XML}, [("edit", {"text": "a\n<parameter=n>"})]),
    # Code is not an example if it is the whole answer, or is never closed, or has been closed.
    (f"```json\n{ITEM.replace('arguments', 'parameters')}\n```\n", BARE, [EDIT]),
    (f"```\n{CALL}\n{CALL}```", JSON, [EDIT, EDIT]),
    (f"Run:\n```sh\nls\n{CALL}", JSON, ["Run:\n```sh\nls\n", EDIT]),
    (f"```sh\nls\n```\n{CALL}", JSON, ["```sh\nls\n```", EDIT]),
    (f"A ` and `b`.\n{json_call(json.dumps({'text': '`'}))}", JSON, ["A ` and `b`.", ("edit", {"text": "`"})]),
    (xml_call(text="```\na") + XML_CALL, XML, [("edit", {"text": "```\na"}), EDIT]),
    ('a\n```\nb\n```[TOOL_CALLS]edit[ARGS]{"n": 1}', MISTRAL, ["a\n```\nb\n```", EDIT]),
]


@pytest.mark.parametrize(("reply", "rules", "want"), FAMILY_REPLIES + STRAY_REPLIES)
def test_replies_as_models_write_them(parse, reply, rules, want):
    assert parse(reply, **rules) == want


@pytest.mark.parametrize(
    ("reply", "rules"),
    [
        (f"Calls look like this:\n```\n{XML_CALL}\n```\nThat is all.", XML),
        (f"Like this:\n  ~~~xml\n{CALL}\n  ~~~", JSON),
        (f"So:\n````md\n```\n{CALL}\n```\n{CALL}\n````", JSON),
        (f"```json\n{ITEM}\n```\nThat is a call.", BARE),
        (f"Write `{XML_CALL}` to call it.", XML),
        ("Write `<|tool_call>call:edit{n:1}<tool_call|>`.", GEMMA),
        (f"A call is {ITEM} in tags, and <function=edit> is its name.", JSON),
        (f"```\n{json_call('{}', 'other')}\n```", JSON),
        (json_call("{}", "other"), JSON),
        (XML_CALL.replace("edit", "other"), XML),
        (f"<|tool_call|>[{NAME_LAST.replace('edit', 'other')}]", LIST),
        ("[TOOL_CALLS]other[ARGS]{}", MISTRAL),
        (ITEM, {"strict_tools": {"edit": True}, **JSON}),  # which the grammar has not seen
    ],
)
def test_an_example_or_an_unknown_tool_is_text(parse, reply, rules):
    assert parse(reply, **rules) == [reply]


def test_code_without_a_call_is_streamed(push):
    got = push("```python\nprint(1)", **JSON)
    assert got["n_early"] == len(got["parts"])


@pytest.mark.parametrize(
    ("reply", "rules"),
    [
        (f"<|tool_call>call:edit{{text:{Q}so far", GEMMA),
        (' to=functions.edit<|message|>{"text": "so far', HARMONY),
        (atem_call(text="so far").partition("</")[0], ATEM),
        ('<tool_call>\n{"name": "edit", "arguments": {"text": "so far', JSON),
        (f'<|tool_call|>[{ITEM}, {{"name": "edit", "arguments": {{"text": "so far', LIST),
        ("<tool_call>\n<function=edit>\n<parameter=text>\nso far", XML),
        ("<tool_call>\n<function=edit>\n<parameter=note>\nso far", XML),
    ],
)
def test_arguments_are_streamed_as_they_are_written(push, reply, rules):
    got = push(reply, **rules)
    assert joined(got["parts"][: got["n_early"]])[-1][1].replace(": ", ":").endswith('":"so far')


@pytest.mark.parametrize(
    ("head", "rules"),
    [
        ('<tool_call>{"name": "edit", "arguments": {"n": ', JSON),
        ("<tool_call>", JSON),
        ("<function=edit><parameter=n>", XML),
    ],
)
def test_brackets_without_end_are_all_given_out(push, head, rules):
    parts = joined(push(head + "[" * 10**5, 1000, **rules)["parts"])
    assert sum(text.count("[") for _, text in parts) == 10**5
    assert all(json.loads(text) for kind, text in parts if kind == "arguments")


def test_the_stop_string_is_named(push):
    got = push("abc", stops=["c", "bc", "x"])
    assert (got["over"], got["stop"]) == (True, "bc")


def test_any_reply_parses_alike_at_any_cuts_and_loses_no_word(parse):
    pieces = ["<tool_call>", "</tool_call>", '<tool_call>{"name": "edit", "arguments": {', "<tool_call><function=edit>"]
    pieces += ["<parameter=text>", "<parameter=n>", "</parameter>", "</function>", "<think>", "</think>", '"k":', "\\u"]
    pieces += ["<|tool_call|>", "<|tool_call|>[", ITEM, NAME_LAST, "<response>", "</response>"]
    pieces += [*'{}[]",:\\<\n\n 1é😀', "WORD", "WORD"]
    rng = random.Random(4)
    for _ in range(1500):
        reply = "".join(rng.choices(pieces, k=rng.randrange(14)))
        rules = {**rng.choice([JSON, XML, LIST]), "reasoning": rng.choice(["none", "none", "possible", "open"])}
        rules["reasoning_format"] = rng.choice(["think", "think-response"])
        got = parse(reply, **rules)  # which also reads every call's arguments as JSON
        assert str(got).count("WORD") == reply.count("WORD") or reply.count("<parameter=") > 1 or '"k":' in reply, reply
        parse(reply, stops=["D\n", "é😀", "1<"], cut_short=True, **rules)


@pytest.mark.parametrize("form", CALL_FORMATS)
def test_every_format_parses_alike_at_any_cuts(ask, parse, form):
    """Replies that the format's grammar allows, spliced with each other and with stray ones."""
    rules = {"calls": form, "tools": TOOLS, "reasoning": "possible", "reasoning_format": CALL_FORMATS[form]}
    own = [sample for sample in ask("constrain", n_samples=20, must_call=True, **rules)["samples"] if sample]
    others = [reply for reply, *_ in FAMILY_REPLIES + STRAY_REPLIES]
    rng = random.Random(form)

    def piece():
        text = rng.choice(rng.choice([own, own, others, ["```\n", "\n```\n", "`", "Hm. "]]))
        start, end = sorted(rng.choices(range(len(text) + 1), k=2))
        return rng.choice([text, text, text[:end], text[start:], text[:start] + text[end:]])

    n_calls = 0
    for _ in range(100):
        more = {"reasoning": rng.choice(["none", "possible", "possible", "open"]), "cut_short": rng.random() < 0.2}
        got = parse("".join(piece() for _ in range(rng.randint(1, 4))), **rules | more)
        n_calls += any(isinstance(part, tuple) for part in got)
    assert n_calls >= 10


def test_null_for_an_optional_argument_that_cannot_be_null_is_left_out(parse):
    """Clients check a call against the tool's schema, and would reject it."""
    tools = [{"type": "function", "function": {"name": "edit", "parameters": PARAMETERS | {"required": ["list"]}}}]
    members = {"n": None, "on": None, "note": None, "list": None, "other": {"n": None}}
    for size in range(1, 4):
        for keys in itertools.permutations(members, size):
            given = {key: members[key] for key in keys}
            want = [("edit", {key: value for key, value in given.items() if key not in ("n", "on")})]
            spelled = {key: json.dumps(value) for key, value in given.items()}
            gemma = ",".join(f"{key}:{text}" for key, text in spelled.items())
            for reply, rules in (
                (json_call(json.dumps(given)), JSON),
                (json_call(json.dumps(given, indent=1).replace("null", "None")), JSON),
                (f"<tool_call>{json.dumps({'arguments': given, 'name': 'edit'})}</tool_call>", JSON),
                (xml_call(**spelled), XML),
                (f"<|tool_call>call:edit{{{gemma}}}<tool_call|>", GEMMA),
            ):
                assert parse(reply, **rules | {"tools": tools}) == want, reply


def test_stop_strings_that_overlap_themselves_and_each_other(push):
    """Against the definition: the reply ends at the first place where any stop string does, before the longest."""
    rng = random.Random(0)
    for _ in range(300):
        text, *stops = (
            "".join(rng.choices("aaéb", k=rng.randint(low, high))) for low, high in [(30, 60)] + [(3, 9)] * 3
        )
        end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), len(text))
        stop = max((stop for stop in stops if text[:end].endswith(stop)), key=len, default="")
        got = push(text, stops=stops)
        assert ("".join(part for _, part in got["parts"]), got["stop"]) == (text[: end - len(stop)], stop)
