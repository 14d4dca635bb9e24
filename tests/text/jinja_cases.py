"""A small template for each feature of Jinja, and the variables that they use."""

VARIABLES = {
    "s": ' \u00a0Héllo, wörld\'s "end"\n',
    "l": [3, 1, 2, 1],
    "d": {"b": 1.0, "A": [None, True], "items": {"k": "é\x00\x7f😀"}, "e": {}},
    "people": [{"name": "b", "age": 30}, {"name": "A", "age": 20}, {"name": "c"}],
    "reals": [0.1, 1e16, 1e15, 1.5e-5, 0.0001, -2.5, 123456.789, 1e100],
}

TERSE = """
1 + 2 * 3 - -4 ; 7 // -2 ; -7 % 3 ; 7 / 2 ; 2 ** 10 ; 2 ** -1 ; 7.5 // 2 ; true + 1 ; 1 / 0 ; 'a' + 1 ; -l[0] | abs
'a' ~ 1 ~ none ~ x ; 'ab' * 2 ; 2 * [1] ; [1] + [2] ; 'a' 'b' ; 1 < 2 < 2 ; 1 == 1.0 ; (1, 2) < (1, 3) ; 'a' < 1
0 or 'x' ; 1 and [] ; not 1 in l ; 5 not in l ; 'ö' in s ; 'b' in d ; 1 in x ; 1 if 0 ; 1 if 0 else 2 if 1 else 3
l[-1] ; l[9] ; l.0 ; l[1:] ; l[::-1] ; l[5:1:-2] ; l[-9:2] ; s[3] ; s[2:-3] ; s[::-2] ; x.y ; none.y
d.nope is defined ; d ; l, ; () ; reals ; [s, "'", '\\u200b'] ; {'a': {'b': 1}} ; d['items'].k ; '\\x41\\n\\'' ; 1e3
[x] ; d | tojson ; d | tojson(indent=2) ; d | tojson(true, sort_keys=true, separators=(',', ':')) ; reals | tojson
1\u00a0if\u00a0l\u2003else\u00a02
x | tojson ; s | trim ; s | length ; s | upper ; s | lower ; 'aB cD-e' | title ; 'aB' | capitalize
s | replace('l', 'L', 2) ; s | e ; s.strip(' \\n') ; s.lstrip() ; s.rstrip('"\\n') ; s.split() ; s.split(',')
s.split(none, 1) ; s.rsplit('l', 1) ; ''.split() ; s.startswith((' ', 'x')) ; s.endswith('x') ; s.find('w')
s.rfind('l') ; s.count('l') ; 'a\\r\\nb\\n'.splitlines() ; '-'.join(['a', 'b']) ; '{}:{}'.format(1, 'a')
'ab'.removeprefix('a') ; 'a\\n\\nb' | indent(2) ; 'a\\nb' | indent(first=true) ; d.get('z') ; d.get('z', 1)
d.keys() | list ; d.values() | list ; d.items() | list ; d | items | list ; d | dictsort ; x | default('a')
'' | d('a', true) ; none | default('a') ; x | length ; 1 | length ; x | list ; 'ab' | list ; l | sort
l | sort(reverse=true) ; l | unique | list ; l | min ; l | max ; l | sum ; l | first ; l | last ; [] | first
l | reverse | list ; l | join(', ') ; l | map('string') | list ; l | select('odd') | list ; l | reject('>', 1) | list
people | sort(attribute='name') ; people | map(attribute='age', default=0) | list
people | join('/', attribute='name') ; people | selectattr('age') | list
people | rejectattr('name', 'in', ['b']) | list ; people | selectattr('age', 'undefined') | list ; '12' | int
'1.9' | int ; 'x' | int(5) ; '2' | float ; range(3) | list ; range(5, 0, -2) | list ; dict(d, z=1, **{'b': 2})
[s is string, d is mapping, s is iterable, none is iterable, d is sequence, true is number, true is integer, 1 is true]
[x is not defined, 0 is sameas false, 6 is divisibleby 3, 1 is in l, 1.0 is float, range is callable, none is none]
"""
EXPRESSIONS = ["{{ " + expression + " }}" for expression in TERSE.strip().replace("\n", " ; ").split(" ; ")]

STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# c #}\n  {{ 1 }}\nd\n",
    "a \n {%- if true -%} \n b {%+ endif +%}\n  {%+ if true %}c{% endif %} {#- x -#} d\r\ne\r",
    "{{ 1 -}} \n {{- 2 }} {% raw %}{{ x }}\n  {% endraw %}\n{ {{ '}}' }} {{ {'a': {'b': 1}}.a.b }} {#-#} {##}.",
    "{% if 0 %}a{% elif [] %}b{% elif 1 %}c{% else %}d{% endif %}",
    "{% for i in l %}{{ loop.revindex0 }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
    "{% for k, v in d.items() if v %}{{ k }}{{ loop.length }}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for i in x %}{% else %}-{% endfor %}",
    "{% for i in l %}{% if i == 1 %}{% continue %}{% elif i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% set a = 1 %}{% for i in l %}{{ a }}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}{{ i }}",
    "{% set n = namespace(a=0) %}{% for i in l %}{% set n.a = n.a + i %}{% endfor %}{{ n.a }}{{ n.b }}",
    "{% set a, b = 1, 2 %}{% set c | upper %}x{{ b }}{% endset %}{{ a }}{{ c }}{% filter trim %} y {% endfilter %}",
    "{% macro f(n, t='!', u=t) %}{{ n ~ u ~ g }}{{ f(n - 1, t='?') if n }}{% endmacro %}{% set g = 7 %}{{ f(2) }}",
    "{% macro f() %}{{ i }}{% endmacro %}{% for i in l %}{{ f() }}{% endfor %}",
    "{% macro f() %}{% endmacro %}{{ f(1) }}",
    "{% set d.b = 1 %}",
    "{% set a, b = l %}",
    "{% for i in none %}{% endfor %}",
    "{{ l.append(1) }}",
    "{% if true %}",
    "{% endfor %}",
    "{{ 'a }}",
    "{{ 1 +  }}",
    "{# a",
]
