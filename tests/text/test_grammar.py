"""Grammars against the jsonschema package: all that the masks let through is valid, and usual valid texts
get through."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field
from support import run, tool
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TOOL = tool("text/tool_grammar")
STOP = "<|im_end|>"
Validator = jsonschema.Draft202012Validator

CORPUS = """{"name": "Zoë", "tags": ["a", "b"], "id": -12.5e3, "ok": true, "no": false, "none": null}
{\n  "x": [1, 20, 300],\n  "y": {"z": "line\\n\\u00e9\\ud83d\\ude42"}\n}
the quick brown fox 中文，汉字 🙂 ab ba abc
</p> <p> </end> 2024-02-29T10:00:00Z a@b.co"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A byte-level vocabulary whose tokens cross JSON's boundaries and cut characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=[STOP, "<p>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rng = random.Random(0)
    tokenizer.train_from_iterator([CORPUS[rng.randrange(len(CORPUS)) :][:6] for _ in range(2000)], trainer)
    folder = tmp_path_factory.mktemp("small")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def ask(folder, cases):
    return json.loads(run(TOOL, folder, STOP, stdin=json.dumps(cases)).stdout)


def walked(folder, schemas, walks, **options):
    """For each schema, its error or the texts of the walks that ended."""
    cases = [{"schema": schema, "walks": walks, "seed": i, **options} for i, schema in enumerate(schemas)]
    return [
        result.get("error") or [text for text in result["walks"] if text is not None]
        for result in ask(folder, cases)
    ]


def assert_valid(schema, texts, validator=Validator):
    assert isinstance(texts, list), (schema, texts)
    checker = validator(schema, format_checker=validator.FORMAT_CHECKER)
    for text in texts:
        value = json.loads(text, parse_int=whole_number)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogates, no infinity
        assert checker.is_valid(value), (schema, text)


def whole_number(text):
    assert abs(int(text)) < 2**63
    return int(text)


def assert_agrees(folder, table):
    """Of each schema's values, exactly the valid ones get through."""
    cases = [{"schema": schema, "texts": list(map(json.dumps, values))} for schema, values in table]
    for (schema, values), result in zip(table, ask(folder, cases), strict=True):
        assert "error" not in result, (schema, result)
        for value, accepted in zip(values, result["accepted"], strict=True):
            assert accepted == Validator(schema).is_valid(value), (schema, value)


class Color(enum.Enum):
    red = "red"
    green = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=150.5)


class Person(BaseModel):
    """Somebody."""

    name: str = Field(min_length=1, max_length=30, description="In full")
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3,5}$")
    color: Color
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    place: tuple[float, float]
    scores: dict[str, int]
    likes: dict[Color, bool]
    note: str | None = None
    extra: Any = None


class Record(BaseModel):
    id: uuid.UUID
    day: datetime.date
    moment: datetime.datetime
    wait: datetime.timedelta
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    price: decimal.Decimal
    tags: set[str]
    colors: set[Color]
    share: float = Field(multiple_of=0.25)
    counts: dict[Annotated[str, Field(pattern="^[a-z]+$")], int]


class Sum(BaseModel):
    left: "Expression"
    right: "Expression"
    operator: Literal["+"]


class Product(BaseModel):
    left: "Expression"
    right: "Expression"
    operator: Literal["*"]


class Expression(pydantic.RootModel):
    root: Annotated[Sum | Product, Field(discriminator="operator")] | int


def nested_sums(depth):
    return {"left": nested_sums(depth - 1), "right": depth, "operator": "+*"[depth % 2]} if depth else 0


DOCUMENTS = {
    Person: {
        "name": 'Zoë "Z" 中文 🙂\t\\',
        "code": "NZ-1234",
        "color": "grün",
        "pets": [{"kind": "dog", "weight": 1e-05}, {"kind": "cat", "lives": 9}],
        "place": [-41.2865, 1.7e300],
        "scores": {"a": 9223372036854775807, "": -3},
        "likes": {"grün": True},
        "extra": [{}, [], {"a": [None, False]}],
    },
    Record: {
        "id": "123e4567-e89b-12d3-a456-426614174000",
        "day": "2000-02-29",
        "moment": "2024-12-31T23:59:59.5+13:00",
        "wait": "P1DT2H",
        "address": "2001:db8::1",
        "price": "-0.50",
        "tags": ["b", "a", "ab"],
        "colors": ["grün", "red"],
        "share": -1.75,
        "counts": {"a": 1},
    },
    Expression: nested_sums(18),  # 2^18 readings until the operators come
}


def test_pydantic_documents_get_through(real_model):
    forms = [{}, {"ensure_ascii": False, "indent": 2}, {"separators": (",", ":")}]
    cases = [
        {"schema": model.model_json_schema(), "texts": [json.dumps(value, **form) for form in forms]}
        for model, value in DOCUMENTS.items()
    ]
    assert [result.get("error") or result["accepted"] for result in ask(real_model, cases)] == [
        [True] * 3
    ] * 3


def test_pydantic_walks_are_valid(small):
    schemas = [model.model_json_schema() for model in DOCUMENTS]
    for schema, texts in zip(schemas, walked(small, schemas, 40), strict=True):
        assert_valid(schema, texts)
        assert len(texts) >= 10


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
PATTERNS = r"""
    ab ^a b$ ^(a|bc)*$ ^a{2,3}?b{2,}$ ^[^a]\.?$ ^(?:a?){2}c$ ^[\w-]+$ ^\D\W\S$ ^[^\s\d]+$ ^.{2}$ (^a|c$)
    ^(?=.*b)(?!.*c$).+$ ^[\x61-\u0062é]+$ ^a{0}b (a*)*c ^$ ^(?P<x>a)\-\t?$
    ^-?(?=.{1,3}$)a+b*$ ^((?!ab).)*$ a(?=b) (?!a)[ab]$ ^(a(?=b)|b(?!b|$)|c)+$
    ^(?!^[-.]*$)a*(?:b{0,2}|(?=[b.]{2}c*$)b\.c*)$
"""
PATTERNS = [*PATTERNS.split(), ZOD_EMAIL]
NAMES = ["a", "b", "ab", "é", 'q"']
BOUNDS = [0, 1, -1, 7, 10, -20, 99, 100, 0.1, -0.25, 2.5, 1e-7, 1e15, 2**53 + 1, -1e19, 1e300]
VALUES = [
    None,
    True,
    False,
    0,
    1,
    2.0,
    -3,
    0.1,
    "",
    "a",
    "ab",
    "é🙂",
    [],
    [1, "a"],
    {},
    {"a": 1, "b": [None]},
]


def random_schema(rng, depth, may_refer=False):
    def child():
        return random_schema(rng, depth - 1, True)

    def branches():
        return [random_schema(rng, depth - 1, may_refer) for _ in range(rng.randint(1, 3))]

    if rng.random() < 0.08:
        return rng.choice([True, True, False, {"$ref": "#"} if may_refer else {}])
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    numeric = {name: lambda: rng.choice(BOUNDS) for name in bounds}
    keywords = {
        "string": {
            "minLength": lambda: rng.randint(0, 4),
            "maxLength": lambda: rng.randint(2, 9),
            "pattern": lambda: rng.choice(PATTERNS),
        },
        "integer": numeric | {"multipleOf": lambda: rng.choice([2, 3, 10])},
        "number": numeric | {"multipleOf": lambda: rng.choice([0.5, 0.25, 1.5, 4])},
        "boolean": {},
        "null": {},
    }
    if depth:
        keywords["array"] = {
            "items": child,
            "prefixItems": lambda: [child() for _ in range(rng.randint(1, 2))],
            "uniqueItems": lambda: True,
            "minItems": lambda: rng.randint(0, 3),
            "maxItems": lambda: rng.randint(1, 4),
        }
        keywords["object"] = {
            "properties": lambda: {name: child() for name in rng.sample(NAMES, 3)},
            "required": lambda: rng.sample(NAMES, rng.randint(0, 2)),
            "additionalProperties": child,
            "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"enum": NAMES[:3]}, {"pattern": "a"}]),
            "minProperties": lambda: 1,
            "patternProperties": lambda: {pattern: child() for pattern in rng.sample(PATTERNS[:7], 2)},
            "maxProperties": lambda: rng.randint(1, 3),
        }
    types = rng.sample(list(keywords) + ["object", "array"] * 2 * bool(depth), rng.choice([1, 1, 1, 2]))
    schema = {name: make() for kind in types for name, make in keywords[kind].items() if rng.random() < 0.4}
    if rng.random() < 0.7:
        schema["type"] = sorted(set(types)) if len(types) > 1 else types[0]
    if rng.random() < 0.15:
        schema.pop("type", None)
        schema |= rng.choice([{"enum": rng.sample(VALUES, 5)}, {"const": rng.choice(VALUES)}])
    if depth and rng.random() < 0.3:
        schema[rng.choice(["anyOf", "allOf", "oneOf"])] = branches()
    if depth and rng.random() < 0.3:
        condition, *_ = branches()
        schema |= rng.choice(
            [
                {"not": condition},
                {"if": condition, "then": branches()[0], "else": branches()[0]},
                {"contains": child()},
                {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"b": condition}},
            ]
        )
    return schema


@pytest.mark.parametrize("seed", range(2))
def test_random_walks_are_valid(small, seed):
    rng = random.Random(seed)
    schemas = [random_schema(rng, 2) for _ in range(250)]
    count = 0
    for schema, texts in zip(schemas, walked(small, schemas, 6), strict=True):
        if isinstance(texts, str):
            assert re.match("no value|.* leads back to itself", texts), (schema, texts)
        else:
            assert_valid(schema, texts)
            count += len(texts)
    assert count > 900


def test_masks_equal_what_is_accepted(small):
    schemas = [
        {"type": "string", "maxLength": 5},
        {"type": "string", "pattern": r"^.{2}\S{1,3}$"},
        {"type": "string", "minLength": 3, "pattern": "^[a-z ]{0,6}$"},
        {"properties": {"name": {"const": 1}}, "additionalProperties": {"const": 2}, "maxProperties": 1},
    ]
    assert all(isinstance(texts, list) and texts for texts in walked(small, schemas, 1, compare=True))
    assert walked(small, [{"type": "string", "maxLength": 6}], 2, compare=True, marker="he")[0]


def test_numbers_keep_their_bounds_exactly(small):
    values = [0, 1, -1, 6, 7, 8, 9, 10, 11, 70, 99, 100, 101, -19, -20, -21, -200, 2**53 + 1, -(2**63) + 1]
    reals = [0.1, 0.09999999999999999, 0.10000000000000002, -0.25, -0.251, 2.49, 2.5, 7.001, 99.5, 0.0001]
    table = [
        ({"type": kind, keyword: bound}, values + reals * (kind == "number"))
        for kind in ("integer", "number")
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        for bound in BOUNDS[:13]
    ]
    table.append(
        ({"type": "number", "minimum": 1e-7, "maximum": 1e20}, [9e-08, 1e-07, 2.5e19, 1.1e20, -1e-06])
    )
    table.append(({"type": "integer", "allOf": [{"multipleOf": 2}, {"multipleOf": 5}]}, values[:-2]))
    assert_agrees(small, table)


def test_patterns_agree_with_python(small):
    rng = random.Random(0)
    texts = ["".join(rng.choices("aabbc.- ", k=rng.randint(0, 5))) for _ in range(60)]
    texts += ["aabb", "a-\t", "a.b@c.de", ".a@c.de", "a..b@c.de"]
    assert_agrees(small, [({"type": "string", "pattern": pattern}, texts) for pattern in PATTERNS])


def test_keywords_agree_with_jsonschema(small):
    pair = {"prefixItems": [{"type": "integer"}, {"type": "string"}]}
    optional = {"properties": {"a": {}, "b": {}, "c": {}}, "additionalProperties": False}
    objects = [
        {},
        {"a": 1},
        {"b": 1},
        {"c": 1},
        {"a": 1, "c": 1},
        {"a": 1, "b": 1, "c": 1},
        {"b": 1, "ab": 1},
    ]
    arrays = [[], [1], ["a"], [1, "a"], [1, "a", None], [1, "a", 2, 3]]
    assert_agrees(
        small,
        [
            (True, VALUES),
            ({"enum": VALUES[::2]}, VALUES),
            ({"enum": VALUES, "type": ["string", "integer"], "minLength": 2, "maximum": 1}, VALUES),
            ({"type": "string", "minLength": 2, "maxLength": 2}, ["a", "é🙂", "\n\\", "🙂", "abc"]),
            ({"anyOf": [{"not": {}}, {"type": "null"}], "x-unknown": 1, "format": "password"}, [None, 1]),
            ({"oneOf": [{"type": "string"}, {"const": 1}, {"enum": [0, None]}]}, VALUES),
            ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"type": "array"}}}, VALUES),
            (pair | {"items": False}, arrays),
            (pair | {"minItems": 1, "maxItems": 3}, arrays),
            (optional, objects),
            (optional | {"required": ["b"], "additionalProperties": True}, objects),
            (optional | {"minProperties": 1, "maxProperties": 2}, objects),
            (optional | {"oneOf": [{"required": ["a"]}, {"required": ["c"]}]}, objects),
            ({"propertyNames": {"pattern": "^[ab]$"}}, objects),
        ],
    )


def test_logic_agrees_with_jsonschema(small):
    listed = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "integer"}, "c": {}}}
    objects = [{}, {"a": "x"}, {"a": "y"}, {"b": 1}, {"a": "x", "b": 1}, {"a": "y", "b": 9, "c": 1}, {"c": 1}]
    keyed = {
        "patternProperties": {"^a": {"type": "string"}, "^b": {"maximum": 5}},
        "additionalProperties": False,
    }
    assert_agrees(
        small,
        [
            ({"not": {"type": "string"}}, VALUES),
            ({"type": "string", "not": {"anyOf": [{"enum": ["a", ""]}, {"pattern": "^é"}]}}, VALUES),
            ({"oneOf": [{"type": "string", "pattern": "a"}, {"type": "string", "minLength": 2}]}, VALUES),
            (listed | {"not": {"required": ["a", "b"]}}, objects),
            (listed | {"dependentRequired": {"a": ["b"]}}, objects),
            (listed | {"if": {"properties": {"a": {"const": "x"}}}, "then": {"required": ["b"]}}, objects),
            (keyed, [*objects, {"ab": "x", "bb": 5}, {"bb": 6}, {"a": 1}]),
            (keyed | {"properties": {"b": {"minimum": 2}}}, [*objects, {"b": 2}, {"b": 6}]),
        ],
    )


def test_unique_items(small):
    rng = random.Random(0)
    kinds = [
        ({"type": "string"}, ["", "a", "ab", "/", "é", "🙂", '"', "\n", "],"]),
        ({"type": "integer"}, [0, 1, 10, -1, 11, 100]),
        ({"type": "integer", "minimum": 1, "maximum": 7}, range(9)),
        ({"enum": ["a", 1, None, "b"]}, ["a", 1, None, "b", "c"]),
        ({"type": "boolean"}, [True, False]),
    ]
    sets = [{"type": "array", "items": items, "uniqueItems": True} for items, _ in kinds]
    lists = [[rng.choices(values, k=rng.randrange(5)) for _ in range(60)] for _, values in kinds]
    assert_agrees(small, list(zip(sets, lists, strict=True)))
    assert_agrees(small, [({"items": sets[0]}, [[["a", "b"], ["a"]], [["a"], ["b", "b"]]])])
    assert_agrees(small, [({"anyOf": [sets[0], {"items": {"type": "null"}}]}, [[None, None], ["a", "a"]])])
    spellings = ['["é", "\\u00E9"]', '["🙂","\\ud83d\\ude42"]', '["/", "\\/"]']
    assert ask(small, [{"schema": sets[0], "texts": spellings}])[0]["accepted"] == [False] * 3
    many = {"type": "array", "items": {"enum": list(range(20))}, "uniqueItems": True}
    schemas = [schema | {"minItems": 2} for schema in [*sets, many]]
    for schema, texts in zip(schemas, walked(small, schemas, 40), strict=True):
        assert_valid(schema, texts)
        assert texts
    assert walked(small, [sets[0], sets[1]], 1, compare=True)


def test_fractional_multiples_are_exact(small):
    schemas = [{"type": "number", "multipleOf": unit} for unit in (0.01, 0.05, 2.5, 1e-6)]
    for schema, texts in zip(schemas, walked(small, schemas, 60), strict=True):
        assert any("." in text for text in texts)
        assert all(decimal.Decimal(text) % decimal.Decimal(str(schema["multipleOf"])) == 0 for text in texts)
    texts = ["19.99", "-0.07", "3", "0.001"]
    cases = [{"schema": schemas[0] | more, "texts": texts} for more in ({}, {"enum": [19.99, 0.001]})]
    assert [result["accepted"] for result in ask(small, cases)] == [
        [True] * 3 + [False],
        [True] + [False] * 3,
    ]


def test_older_dialects(small):
    schemas = [
        {"type": "array", "items": [{"type": "null"}], "additionalItems": {"type": "boolean"}, "minItems": 2},
        {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
        {"type": "boolean", "nullable": True},
    ]
    arrays, twos, flags = walked(small, schemas, 30)
    assert_valid(schemas[0], arrays, jsonschema.Draft4Validator)
    assert arrays and set(twos) == {"2"} and set(flags) == {"true", "false", "null"}


FORMATS = {
    "date": (datetime.date.fromisoformat, "1900-02-28", "1900-02-29"),
    "time": (datetime.time.fromisoformat, "23:59:00-03:30", "24:00:00Z"),
    "date-time": (datetime.datetime.fromisoformat, "2024-02-29T00:00:00Z", "2024-04-31T00:00:00Z"),
    "duration": (re.compile(r"P(?=.)(\d+[YMDW])*(T(\d+[HMS])+)?").fullmatch, "P1Y2MT3S", "PT"),
    "uuid": (uuid.UUID, str(uuid.UUID(int=7**40)), "123"),
    "ipv4": (ipaddress.IPv4Address, "10.0.255.1", "10.0.256.1"),
    "ipv6": (ipaddress.IPv6Address, "fe80::1:2", "1::2::3"),
    "hostname": (lambda text: text.encode("idna"), "a-b.example", "a-.example"),
    "email": (re.compile(r"[^@\s]+@[^@\s]+\.[^@\s]+").fullmatch, "a.b+c@example.org", "a..b@example.org"),
    "uri": (re.compile(r"[a-z][\w+.-]*:[!-~]+").fullmatch, "https://a.example:80/b%20c?d=e#f", "a/b"),
    "uri-reference": (re.compile(r"[!-~]*").fullmatch, "../a/b?c", "a b"),
    "json-pointer": (re.compile(r"(?s)(?!.*~(?![01]))(/.*)?").fullmatch, "/a~1b/0", "a"),
}


def test_formats(small):
    cases = [
        {"schema": {"type": "string", "format": name}, "walks": 20, "texts": list(map(json.dumps, texts))}
        for name, (_, *texts) in FORMATS.items()
    ]
    for (parse, *_), result in zip(FORMATS.values(), ask(small, cases), strict=True):
        texts = [json.loads(text) for text in result["walks"] if text]
        assert result["accepted"] == [True, False] and texts and all(map(parse, texts))


def test_only_tidy_json_gets_through(small):
    refused = [" 1", "1 ", "[1,]", "[1 ,2]", "[  1]", "[\n\n1]", "[\n" + " " * 41 + "1]", "01", "1.", "1e999"]
    refused += ["9223372036854775808", '"\n"', r'"\ud83d"', r'"\ude42"', r'"\u0000"', r'"\x"', '"<p>"', ""]
    twice = {"properties": {"é": {}}, "additionalProperties": True}
    results = ask(
        small,
        [
            {"schema": True, "texts": refused},
            {"schema": twice, "texts": ['{"é":1,"é":2}', r'{"é":1,"\u00E9":2}', '{"é":1,"éé":2}']},
        ],
    )
    assert [result["accepted"] for result in results] == [[False] * len(refused), [False, False, True]]


def test_free_text_and_bare_strings(small):
    schema = {"type": ["string", "array"], "items": {"type": "string"}, "maxLength": 9}
    free, bare, listed = ask(
        small,
        [
            {"without": ["ab", "e", "中"], "walks": 100, "texts": ["", 'a"\n文b', "aab", "文中"]},
            {
                "schema": schema,
                "marker": "</x>",
                "texts": ['a"\n\\ </x', "a</x>", '["abcdefghij"]', "a" * 10],
            },
            {"schema": {"enum": ["a b", "</x>", 1]}, "marker": "</x>", "walks": 20},
        ],
    )
    assert free["accepted"] == [True, True, False, False]
    assert any(free["walks"]) and not any(re.search("ab|e|中", text) for text in free["walks"])
    assert bare["accepted"] == [True, False, True, False]
    assert set(listed["walks"]) == {"a b", "1"}


def test_a_long_reply_outlasts_the_matchers_memory(small):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 2000}}
    texts = [json.dumps(["é" * count], ensure_ascii=False) for count in (2000, 2001)]
    assert ask(small, [{"schema": schema, "texts": texts}])[0]["accepted"] == [True, False]


@pytest.mark.parametrize("strip", [False, True])
def test_a_first_token_may_lose_its_space(tmp_path, strip):
    pieces = ["▁", "▁▁", '▁"', '"', "a", "▁a", "▁▁a", STOP] + [f"<0x{byte:02X}>" for byte in b" \xc3\xa9"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    first = decoders.Replace("▁", " ") if strip else decoders.Metaspace()
    last = [decoders.Strip(" ", 1, 0)] * strip
    tokenizer.decoder = decoders.Sequence([first, decoders.ByteFallback(), decoders.Fuse(), *last])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    values = ["a", " a", "  é", "a a"]
    assert set(walked(tmp_path, [{"enum": values}], 200, marker="b", compare=True)[0]) == set(values)


UNSUPPORTED = {
    "maxContains": 1,
    "unevaluatedItems": False,
    "unevaluatedProperties": False,
    "$dynamicRef": "#a",
    "$recursiveRef": "#",
    "multipleOf": 0.12345,
    "minProperties": 2,
}
MALFORMED = {"type": "text", "required": True, "minLength": -1, "enum": 1, "items": 1, "maximum": "1"}
BAD_PATTERNS = r"\bx (a)\1 \p{L} (?=a(?=b)) (?<=a)b (?i)a a++ a{,2} a{3,2} [b-a] []a] [a (a a) a\ \ud83d"


def test_refusals_name_the_keyword_and_its_place(small):
    cases = [*UNSUPPORTED.items(), *MALFORMED.items()]
    cases += [("pattern", pattern) for pattern in [*BAD_PATTERNS.split(), "(" * 999, "\0"]]
    cases += [("$ref", to) for to in ("#/none", "other.json", "#anchor", "", "#/$defs/a/anyOf/1")]
    schemas = [
        {"properties": {"p": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"anyOf": [True, {keyword: value}]}}}
        for keyword, value in cases
    ]
    for (keyword, _), error in zip(cases, walked(small, schemas, 0), strict=True):
        assert f'"{keyword}" at #/$defs/a/anyOf/1 ' in error


def test_unsatisfiable_schemas_are_refused(small):
    schemas = [
        False,
        {"enum": []},
        {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
        {"type": "string", "pattern": "^a{3}$", "maxLength": 2},
        {"type": "array", "minItems": 2, "maxItems": 1},
        {"type": "object", "required": ["a"], "additionalProperties": False},
        {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}},
    ]
    assert all("no value" in error for error in walked(small, schemas, 0))


def test_limits(small):
    def wrapped(count, wrap):
        schema = True
        for _ in range(count):
            schema = wrap(schema)
        return schema

    def either(name):
        return {"anyOf": [{"required": [name]}, {"properties": {name: False}}]}

    many = {f"property_{i}": {"type": "string", "maxLength": 10**9 + i} for i in range(5000)}
    cases = [
        (wrapped(300, lambda inner: {"items": inner}), "nested too deeply"),
        (wrapped(200, lambda inner: {"allOf": [inner]}), "too many others"),
        ({"allOf": [either(str(i)) for i in range(40)]}, "too large at #"),
        ({"pattern": "a.{40}$"}, "too large at #"),
        ({"minItems": 1e18}, "too large at #"),
        ({"properties": many, "additionalProperties": {"enum": list(many)}}, None),
    ]
    for (_, words), error in zip(cases, walked(small, [schema for schema, _ in cases], 0), strict=True):
        assert words in error if words else error == []
