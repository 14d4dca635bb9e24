"""Grammars: every random walk through one is valid, sound values are accepted, and the rest is refused by name."""

import json
import random

import jsonschema
import pytest
from text_support import CALL_FORMATS, samples, trained_driver


def obj(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def string(**more):
    return {"type": "string", **more}


def array(items, **more):
    return {"type": "array", "items": items, **more}


INTEGER, NULL = {"type": "integer"}, {"type": "null"}
TREE = {"$ref": "#/$defs/a~1b", "$defs": {"a/b": obj(["n"], n=INTEGER, kids=array({"$ref": "#"}, maxItems=2))}}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"

# A schema, and values that it must accept.
SCHEMAS = [
    ({}, [None, -1.5e-7, "a", [[]], {"a": {"b": [1, True]}}]),
    ({"type": "object"}, [{}, {"é": 'a"\n😀\x01', "b": None}]),
    ({"type": ["integer", "null"]}, [0, -12, None]),
    (obj(["b"], a=INTEGER, b=string(), c=NULL), [{"b": ""}, {"a": 1, "b": "x", "c": None}]),
    (obj([], a=INTEGER, b=INTEGER), [{}, {"b": 1}]),
    ({**obj(["a", "z"], a=NULL), "additionalProperties": INTEGER}, [{"a": None, "z": 1, "ab": 2}]),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 1, "maxProperties": 2}, [{"b": 1}]),
    (obj([], a=False, b={"not": {}}, c={"$ref": "#/$defs/x"}) | {"$defs": {"x": obj(x={"$ref": "#/$defs/x"})}}, [{}]),
    ({"enum": [1, 2.5, 'a"', None, "long"], "maxLength": 2, "maximum": 2}, [1, None, 'a"']),
    ({"type": "string", "const": "x"}, ["x"]),
    ({"enum": [1, 2, [3]], "const": 2}, [2]),
    (string(minLength=2, maxLength=3), ["😀\n", "abc"]),
    (array(INTEGER, minItems=2, maxItems=3), [[1, 2], [1, 2, 3]]),
    ({"const": [0.1 + 0.2]}, []),
    (array(NULL, maxItems=0), [[]]),
    ({"type": "array", "prefixItems": [INTEGER, NULL], "items": False, "minItems": 1}, [[1], [1, None]]),
    ({"type": "array", "prefixItems": [NULL], "items": INTEGER, "minItems": 3}, [[None, 1, 2, 3]]),
    (TREE, [{"n": 1, "kids": [{"n": 2, "kids": [{"n": 3}]}]}]),
    ({"anyOf": [obj(a=INTEGER, b=NULL), obj(a=INTEGER, c=NULL), NULL]}, [{"a": 1, "c": None}, None]),
    ({"oneOf": [obj(k={"const": 1}), obj(k={"const": 2}), obj(other=NULL), INTEGER]}, [{"k": 2}, 3]),
    ({"allOf": [obj(a=INTEGER), obj(a={"minimum": 5}, b=NULL)]}, [{"a": 5, "b": None}]),
    ({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}, [0, -9007199254740991]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.7976931348623157e308}, [0.001, 12345]),
    ({"type": "integer", "multipleOf": 7, "minimum": -30, "maximum": 100}, [-28, 0, 98]),
    ({"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9}, [0.5, 8.75, 9]),
    (string(pattern=r"^[A-Z]{2}-\d{3,4}$"), ["AB-1234"]),
    (string(pattern=r"ab|^\x63\.$", maxLength=4), ["xaby", "c."]),
    (string(pattern=r'^(?:[^a-y]"|\\\t)+$', minLength=3, maxLength=5), ['é"\\\t']),
    (string(pattern=r"^(?=.*\d)(?=.*[A-Z])\w{3}$"), ["a1B"]),
    (string(format="email", pattern=ZOD_EMAIL, maxLength=12), ["a.b@c.de"]),
    (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.50"]),
    (string(format="sonnet"), ["any"]),
    ({"type": "number", "multipleOf": 2.5, "maximum": 1000, "minimum": -1000}, [-7.5, 0, 15, 15.0]),
    ({"type": "integer", "multipleOf": 3600, "minimum": 0, "maximum": 10**6}, [0, 7200, 18000]),
    (string(pattern=r"(?i)\A[^a-w]b\Z"), ["Xb", "yB"]),
    (array({}, uniqueItems=True, maxItems=4), [[1, "1", [1], {"a": 1}], [[1, 1], 12, 1, 1.5]]),
    (array(string(maxLength=1), uniqueItems=True, minItems=3), [[",", '"', "]", " ", ""]]),
    (array(obj(a={"type": "boolean"}, b={"enum": [1, 10]}), uniqueItems=True, minItems=4), []),
    (array(array({"enum": [1, 2]}, uniqueItems=True), uniqueItems=True, minItems=4), [[[], [1], [1, 2], [2, 1]]]),
    (array(array(INTEGER, uniqueItems=True, maxItems=1), maxItems=3), [[[1], [1]]]),
    ({"type": "object", "propertyNames": {"enum": ["a", "ab", ":"]}, "minProperties": 3}, []),
    (
        obj(ab={"maximum": 9})
        | {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}, "additionalProperties": NULL},
        [{"ab": 5, "a": 1, "b": "x", "axb": 7, "c": None}],
    ),
]


@pytest.fixture(scope="module")
def ask(build, tmp_path_factory):
    with trained_driver(build, tmp_path_factory) as ask:
        yield ask


@pytest.mark.parametrize(("schema", "values"), SCHEMAS, ids=lambda value: json.dumps(value)[:50])
def test_schemas(ask, schema, values):
    for sample in samples(ask, schema=schema):
        jsonschema.validate(json.loads(sample), schema)
    layouts = [{}, {"indent": 4, "ensure_ascii": False}, {"separators": (",", ":")}]
    layouts = layouts[1:2] if "pattern" in schema else layouts
    texts = [json.dumps(value, **layout) for value in values for layout in layouts]
    assert ask("constrain", schema=schema, texts=texts)["accepts"] == [True] * len(texts), texts


def test_bounds_on_numbers_are_exact(ask):
    rng = random.Random(5)

    def number():
        return round(rng.choice([-1, 1]) * rng.choice([0, 1, 9, 10, 100, 120 * rng.random()]), rng.randrange(3)) + 0

    for _ in range(100):
        low, high = sorted([number(), number()])
        keywords = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        schema = {"type": rng.choice(["integer", "number"]), keywords[0]: low, keywords[1]: high}
        values = [round(value + step, 2) + 0 for value in (low, high, number()) for step in (0, 0.01, -0.01, 1, -1, 10)]
        values = [int(value) if value == int(value) else value for value in values]
        got = ask("constrain", schema=schema, texts=[json.dumps(value) for value in values])
        want = [jsonschema.Draft202012Validator(schema).is_valid(value) for value in values]
        assert got.get("accepts", [False] * len(values)) == want, (schema, values)


def test_a_count_with_a_fraction_is_rounded_inwards(ask):
    got = ask("constrain", schema=array(INTEGER, minItems=1.5, maxItems=2.5), texts=["[1]", "[1,2]", "[1,2,3]"])
    assert got["accepts"] == [False, True, False]


def test_there_is_no_room_to_ramble(ask):
    texts = ["[\n\n1]", "[" + " " * 40 + "1]", " [1]", "[1]\n", "[" + "1" * 40 + "]", "[1,]", "[01]", '["\\ud800"]']
    assert not any(ask("constrain", schema={}, texts=texts)["accepts"])


def test_properties_without_a_type_mean_an_object(ask):
    assert ask("constrain", schema={"properties": {"a": {}}}, texts=['{"a": 1}', "1"])["accepts"] == [True, False]


def test_a_large_schema_compiles(ask):
    fields = [{"type": "integer", "minimum": -(2**53), "maximum": 2**53}, string(format="date-time"), string()]
    wide = obj([], **{f"field_{i}": fields[i % 3] for i in range(2000)}, last={"enum": list(map(str, range(5000)))})
    assert ask("constrain", schema=wide, texts=['{"field_1500": 3, "last": "4999"}'])["accepts"] == [True]


def test_an_ambiguous_schema_stays_cheap(ask):
    twins = [array({"$ref": "#"}, maxItems=n) for n in (1, 2)]
    assert ask("constrain", schema={"anyOf": twins}, texts=["[" * 60 + "]" * 60])["accepts"] == [True]


@pytest.mark.parametrize(
    ("reasoning", "want"),
    [
        ("none", [True, False, False, False]),
        ("possible", [True, True, False, False]),
        ("open", [False, True, True, False]),
    ],
)
def test_reasoning_is_free(ask, reasoning, want):
    texts = ["1", "<think>\na <</ b</think>\n\n1", "é</thin</think>1", "<think></think>a</think>1"]
    assert ask("constrain", schema=INTEGER, reasoning=reasoning, texts=texts)["accepts"] == want


def test_an_answer_may_stand_between_the_formats_tags(ask):
    texts = ["<think>a</think>\n<response>1</response>", "<think>a</think>1", "<response>1", "<response>a</response>"]
    got = ask("constrain", schema=INTEGER, reasoning="possible", reasoning_format="think-response", texts=texts)
    assert got["accepts"] == [True, True, False, False]


PARAMETERS = {
    "find": obj(["text"], text=string(), n={"$ref": "#/$defs/n"}, unit={"enum": ["1", "c", None]}, at=array(NULL))
    | {"$defs": {"n": {"type": "integer", "minimum": 3}}},
    "code": obj(id=string(pattern=r"^\d\n?$")),
    "now": {"type": "object", "properties": {}, "maxProperties": 0},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": value}} for name, value in PARAMETERS.items()]


def called_tools(ask, reply, rules, schemas=PARAMETERS):
    """The tools that the reply calls, each with arguments that fit its schema."""
    parts = ask("parse", bytes=list(reply.encode()), max_piece=10**6, **rules)["parts"]
    calls = [(name, json.loads(parts[i + 1][1])) for i, (kind, name) in enumerate(parts) if kind == "call"]
    for name, arguments in calls:
        assert jsonschema.Draft202012Validator(schemas[name]).is_valid(arguments), reply
    assert "text" not in dict(parts) or not rules.get("must_call"), reply
    return [name for name, _ in calls]


def family_rules(form, **more):
    has_headers = form in ("harmony", "atem")
    reasoning = {"reasoning": "possible", "reasoning_format": form} if has_headers else {}
    return {"calls": form, "tools": TOOLS, **reasoning, **more}


@pytest.mark.parametrize("form", CALL_FORMATS)
@pytest.mark.parametrize("name", ["", "find"])
def test_a_forced_call_parses_and_fits_its_tool(ask, form, name):
    rules = family_rules(form, must_call=True, tool_name=name)
    replies = [called_tools(ask, sample, rules) for sample in samples(ask, 40, **rules)]
    assert all(len(called) == 1 if name else called for called in replies)
    assert {tool for called in replies for tool in called} == ({name} if name else set(PARAMETERS))


@pytest.mark.parametrize("form", ["qwen-xml", "atem", "glm", "gemma"])
@pytest.mark.parametrize(
    "schema",
    [
        obj(a={"enum": ["1", 2, "null", "[]", [3], "true", False, '<|"|>', "</parameter></function>"]}),
        obj(
            a={"anyOf": [string(pattern=r"^(\d|x|\[\])$"), {"type": "integer", "minimum": 10}, array(NULL, minItems=1)]}
        ),
        {"anyOf": [obj(a=string(pattern=r"^[\dx]$"), s=NULL), obj(a={"const": 77})]},
        obj(["a"], a=string(pattern=r"^x\n<parameter=b>\n<arg_key>b</arg_key><arg_value>$"), b=INTEGER),
        obj(a=array({"const": "</arg_value></tool_call></parameter></function>"}, minItems=1, maxItems=1)),
        obj(a={"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": NULL}),
        obj(a=array({"anyOf": [{"enum": ['"', "a,", "\\"]}, string(pattern='^[x"]$')]}, uniqueItems=True, minItems=3)),
    ],
    ids=["enum", "union", "branches", "tag in a string", "tag in JSON", "free keys", "a set"],
)
def test_a_forced_value_without_quotes_is_read_back_as_its_type(ask, form, schema):
    rules = family_rules(form, must_call=True, single_call=True, tools=[{"name": "f", "parameters": schema}])
    for sample in samples(ask, 20, **rules):
        assert called_tools(ask, sample, rules, {"f": schema}) == ["f"]


OPENINGS = {
    "hermes": "<tool_call>",
    "qwen-xml": "<function=",
    "json-list": "<|tool_call|>",
    "gemma": "<|tool_call>",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.",
    "atem": " to=find<|message|><atem:function_calls>",
    "mistral": "[TOOL_CALLS]",
    "mistral-list": "[TOOL_CALLS]",
    "glm": "<tool_call>",
}


@pytest.mark.parametrize("form", [*OPENINGS, "bare-json"])
def test_a_strict_call_is_constrained_from_its_opening_tag(ask, form):
    rules = family_rules(form, strict_tools=dict.fromkeys(PARAMETERS, True))
    prose = "" if "reasoning" in rules or form == "bare-json" else "Let me see. <"
    prefix = prose + OPENINGS.get(form, " {")
    assert ask("constrain", texts=["", "Any <text> {", prefix], **rules)["accepts"] == [True, True, False]
    assert all(called_tools(ask, sample, rules) for sample in samples(ask, prefix=prefix, **rules))


def test_only_strict_tools_are_held_to_their_schemas(ask):
    tools = [*TOOLS, {"name": "loose", "parameters": {"if": {}}}]
    call = "<tool_call>\n<function={}>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>".format
    rules = {"calls": "qwen-xml", "tools": tools, "strict_tools": {"now": True}, "reasoning": "open"}
    texts = [f"</think>{call('loose')} ok", call("loose"), f"{call('now')}</think>", call("now")]
    texts += [f"</think>{call('loose')}{call('now')}", f"</think>{call('other')}"]
    assert ask("constrain", texts=texts, **rules)["accepts"] == [True, True, True, False, False, False]


@pytest.mark.parametrize(
    ("form", "opening"),
    [
        ("gemma", "<|channel>thought\nHm.\n<channel|>"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("atem", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>"),
        ("mistral", "[THINK]Hm.[/THINK]"),
    ],
)
def test_json_output_follows_each_familys_reasoning(ask, form, opening):
    rules = {"schema": INTEGER, "reasoning": "possible", "reasoning_format": form}
    assert ask("constrain", texts=[opening + "12", opening + "a", opening], **rules)["accepts"] == [True, False, False]
    for sample in samples(ask, **rules):
        parts = ask("parse", bytes=list(sample.encode()), max_piece=10**6, **rules)["parts"]
        assert isinstance(json.loads(dict(parts)["text"]), int)


@pytest.mark.parametrize(("limit", "twice"), [("none", True), ("single_call", False), ("improvised", False)])
def test_whether_a_second_call_may_follow(ask, limit, twice):
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    got = ask(
        "constrain", calls="hermes", tools=TOOLS, must_call=True, texts=[call, f"{call}\n{call}"], **{limit: True}
    )
    assert got["accepts"] == [True, twice]


def test_a_schema_beside_tools_allows_either(ask):
    texts = ["1", '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', "a"]
    assert ask("constrain", schema=INTEGER, calls="hermes", tools=TOOLS, texts=texts)["accepts"] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (string(pattern="^([a-z$"), 'the pattern "^([a-z$"'),
        (string(pattern=r"(a)\1"), "an escape"),
        (string(pattern="(?<=a)b"), "looks behind"),
        (string(pattern="a$b"), "anchor"),
        (string(pattern="a[ab]{40}$"), "too intricate"),
        (array({"type": "object"}, uniqueItems=True), "uniqueItems on objects"),
        (array({"enum": [1, 2]}, uniqueItems=True, minItems=3), "no value fits"),
        ({"$ref": "#"}, "cycle"),
        (obj(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}, "cycle"),
        ({"anyOf": [NULL, {"allOf": [{"$ref": "#"}]}]}, "cycle"),
        ({"if": {}, "then": {}}, "enforce if"),
        ({"const": [], "minItems": 1}, "a listed array"),
        ({"not": INTEGER}, '"not"'),
        ({"patternProperties": {str(i): {} for i in range(33)}}, "32 patternProperties"),
        ({"oneOf": [INTEGER, {"minimum": 0}]}, "oneOf"),
        ({"multipleOf": 12347}, "multipleOf"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "text"}, '"type" is malformed'),
        (string(maxLength="3"), '"maxLength" is malformed'),
        (obj(a=3), "must be an object"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits"),
        (obj(a={"$ref": "#"}), "no value fits"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name(ask, schema, words):
    assert words in ask("constrain", schema=schema)["error"]


ZEROS = [0] * 300
BLOW_UPS = {
    "a long pattern": (string(pattern="(" * 10**6), "4096 bytes"),
    "nested groups": (string(pattern="(" * 99), "64 groups"),
    "counted repeats": (string(pattern="^((a{1000}){1000}){1000}$"), "20000000 steps"),
    "a product of choices": ({"allOf": [{"anyOf": [NULL] * 20}] * 10}, "20000000 steps"),
    "large listed values": (
        {"allOf": [{"enum": [[*ZEROS, i + k] for i in range(400)]} for k in (0, 400)]},
        "20000000 steps",
    ),
    "a long list in each branch": (
        {"anyOf": [{}] * 10**4, "type": "object", "required": ["a"] * 10**5},
        "20000000 steps",
    ),
    "a long chain": ({"allOf": [NULL] * 24}, "24 schemas"),
    "a long reference": ({"$ref": "#/" + "a" * 1024}, "1024 bytes"),
    "many properties": (obj([], **{str(i): NULL for i in range(5001)}), "5000 properties"),
}


@pytest.mark.parametrize("name", BLOW_UPS)
def test_a_schema_that_blows_up_meets_a_limit(ask, name):
    schema, limit = BLOW_UPS[name]
    assert limit in ask("constrain", schema=schema)["error"]


@pytest.mark.parametrize(
    ("form", "name", "parameters", "words"),
    [
        ("hermes", 'a"b', {}, "cannot spell"),
        ("qwen-xml", "f", obj(**{"a>b": NULL}), "cannot spell"),
        ("qwen-xml", "f", {"const": {"a": 1}}, "const"),
    ],
)
def test_a_call_that_could_not_be_read_back_is_refused(ask, form, name, parameters, words):
    tools = [{"name": name, "parameters": parameters}]
    assert words in ask("constrain", calls=form, tools=tools, must_call=True)["error"]


def test_an_unknown_tool_cannot_be_forced(ask):
    assert '"other"' in ask("constrain", calls="hermes", tools=TOOLS, must_call=True, tool_name="other")["error"]


def test_each_nested_array_has_its_own_unique_items(ask):
    """One matcher reads all the texts, so it goes back and forth between lists that share items."""
    rng = random.Random(0)
    inner = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    values = [[rng.choices(range(8), k=rng.randint(1, 3)) for _ in range(rng.randint(1, 4))] for _ in range(1000)]
    are_unique = [all(len(set(items)) == len(items) for items in [*rows, [*map(tuple, rows)]]) for rows in values]
    got = ask("constrain", schema=inner | {"items": inner}, texts=[json.dumps(value) for value in values])
    assert got["accepts"] == are_unique and 200 < sum(are_unique) < 800
