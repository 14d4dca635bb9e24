"""The interpreter against jinja2, feature by feature; and its bounds."""

import random

import pytest
from jinja_cases import EXPRESSIONS, STATEMENTS, VARIABLES
from text_support import jinja2_text, trained_driver, trl_templates


@pytest.fixture(scope="module")
def render(build, tmp_path_factory):
    with trained_driver(build, tmp_path_factory) as ask:
        yield lambda source, variables=VARIABLES: ask("render", template=source, variables=variables)


def test_expressions(render):
    for source in EXPRESSIONS:
        assert render(source).get("text") == jinja2_text(source, VARIABLES), source


def test_reals_print_as_in_python(render):
    rng = random.Random(6)
    reals = [0.0, 5e-324, 1.7976931348623157e308, 0.1 + 0.2, 1e23, 100.0]
    reals += [round(rng.uniform(-9, 9), rng.randrange(18)) * 10.0 ** rng.randrange(-20, 20) for _ in range(2000)]
    assert render("{{ reals }}", {"reals": reals})["text"] == str(reals)


@pytest.mark.parametrize("source", STATEMENTS)
def test_statements(render, source):
    assert render(source).get("text") == jinja2_text(source, VARIABLES)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% set r = range(9999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "too many steps"),
        ("{% set n = namespace(s=s) %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "memory"),
        ("{{ l * 99999999999999999 }}", "memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
        (
            "{% set n = namespace(l=l) %}{% for i in range(9999) %}{% set n.l = [n.l] %}{% endfor %}{{ n.l }}",
            "too deeply",
        ),
        ("{{ " + "(" * 9999 + " }}", "too deeply"),
        ("{{ 1" + " + 1" * 9999 + " }}", "too deeply"),
        ("{% if 1 %}" * 9999, "too deeply"),
        ("{% set a = 'a' * 999999 %}{{ (a ~ 'b').strip('c' * 999999 ~ 'a') }}", "too many steps"),
        ("{% set a = ' ' * 999999 %}{% for i in range(99999) %}{{ a | int }}{% endfor %}", "too many steps"),
        ("{% set a = ' ' * 999999 %}{% for i in range(99999) %}{{ a.split() }}{% endfor %}", "too many steps"),
        ("{{ dict(" + "a=1, " * 257 + ") }}", "limit is 256"),
        ("{{ " + "[" * 10**6 + " }}", "limit is"),
        ("{{ 9 ** 99 }}", "too large"),
        ("\n\n{{ 1 | nope }}", "line 3: there is no filter nope"),
    ],
    ids=lambda text: text[:40],
)
def test_a_runaway_template_is_stopped(render, source, words):
    assert words in render(source)["error"]


def test_a_damaged_template_gives_text_or_a_line_number(render):
    rng = random.Random(3)
    sources = [*STATEMENTS, trl_templates()["qwen3_coder"]]
    for _ in range(1500):
        source = rng.choice(sources)
        cut, other = rng.randrange(len(source)), rng.randrange(len(source))
        got = render(source[:cut] + source[other : other + rng.randrange(9)] + source[cut + rng.randrange(4) :])
        assert "text" in got or got["error"].startswith("line ")
