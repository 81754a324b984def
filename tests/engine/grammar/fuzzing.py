"""Seeded generators of schemas, regexes, GBNF and tools: well-formed ones, broken ones and costly ones."""

import json
import re

NAMES = ["a", "b", "ab", "", "é", "<|im_end|>", "</parameter>", 'q"\\', "$ref", "\x7f\n", "😀"]
JUNK = [None, True, False, -1, 0, 1.5, 2**64, 10**400, 1e308, "", "x", "\\", "#", "#/a", [], [[]], {}, {"a": []}, ["x"]]
KEYWORDS = [
    "type",
    "const",
    "enum",
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "$ref",
    "$defs",
    "$id",
    "$anchor",
    "$schema",
    "nullable",
    "discriminator",
    "uniqueItems",
    "minProperties",
    "x-guidance",
]


def number(rng):
    sign = rng.choice([1, 1, -1])
    return sign * rng.choice(
        [
            rng.randint(0, 3),
            round(rng.uniform(0, 3), rng.randint(1, 3)),
            rng.random(),
            10 ** rng.randint(-30, 25),
            2 ** rng.choice([31, 53, 60, 63, 64]) + rng.randint(-3, 3),
            rng.randint(10**17, 10**19),
        ]
    )


def value(rng, depth=2):
    if depth and rng.random() < 0.3:
        items = [value(rng, depth - 1) for _ in range(rng.randint(0, 2))]
        return rng.choice([items, dict(zip(rng.sample(NAMES, len(items)), items, strict=True))])
    return rng.choice([None, True, number(rng), rng.choice(NAMES)])


def regex(rng, depth=2):
    """In the syntax that Python and Rust share."""
    if depth == 0 or rng.random() < 0.3:
        literal = re.escape(rng.choice(NAMES))
        atom = rng.choice(["a", "b", "/", "[a-c]", "[^a]", r"\d", r"\w", r"[\d/]", r"\\", ".", f"({literal})"])
    else:
        atom = "(" + rng.choice(["", "|"]).join(regex(rng, depth - 1) for _ in range(rng.randint(1, 3))) + ")"
    return atom + rng.choice(["", "", "", "?", "*", "+", "{2}", "{0,2}"] if len(atom) < 6 else ["", "?"])


def schema(rng, depth=3, references=False):
    """Valid, though nothing may satisfy it. With `references`, it may refer to the root's definition."""

    def child():
        return schema(rng, depth - 1, references)

    def some(**keywords):
        return {keyword: each for keyword, each in keywords.items() if rng.random() < 0.6}

    kinds = ["number", "number", "string", "const", "enum"] + ["object", "array", "union", "tagged"] * (depth > 0)
    match rng.choice(kinds + ["reference"] * references):
        case "number":
            low = number(rng)
            high = rng.choice([number(rng), low + rng.choice([0, 0.5, 1, 7])])
            low, high = sorted([low, high])
            bounds = {
                rng.choice(["minimum", "exclusiveMinimum"]): low,
                rng.choice(["maximum", "exclusiveMaximum"]): high,
            }
            multiple = {"multipleOf": rng.choice([3, 0.25, 0.07, 1e-5, 10**9])} if rng.random() < 0.15 else {}
            return {"type": rng.choice(["integer", "number"])} | some(**bounds) | multiple
        case "string":
            return {"type": "string"} | some(pattern=f"^{regex(rng)}$", minLength=rng.randint(0, 2), maxLength=6)
        case "const":
            return {"const": value(rng)}
        case "enum":
            return {"enum": [value(rng) for _ in range(rng.randint(1, 3))]}
        case "object":
            properties = {name: child() for name in rng.sample(NAMES, rng.randint(0, 3))}
            required = [name for name in properties if rng.random() < 0.6]
            return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        case "array":
            return {"type": "array", "items": child()} | some(prefixItems=[child()], minItems=1, maxItems=3)
        case "union":
            return {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [child(), child()]}
        case "tagged":
            options = [{"tag": {"const": rng.choice("xyz")}, "a": child()} for _ in range(2)]
            return {
                "oneOf": [{"type": "object", "properties": each, "additionalProperties": False} for each in options]
            }
        case _:
            return {"$ref": "#/$defs/shared"}


def whole_schema(rng):
    return schema(rng, references=True) | {"$defs": {"shared": schema(rng, 1)}}


def break_schema(rng, whole):
    """Sets a few keywords, anywhere, to values that may be of the wrong kind."""
    whole = json.loads(json.dumps(whole))
    parts = [whole]
    for part in parts:
        children = part.values() if isinstance(part, dict) else part
        parts += [each for each in children if isinstance(each, dict | list)]
    for _ in range(rng.randint(1, 3)):
        part = rng.choice([each for each in parts if isinstance(each, dict)])
        part[rng.choice(KEYWORDS)] = rng.choice([rng.choice(JUNK), [rng.choice(JUNK)], schema(rng, 1)])
    return whole


def break_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        insert = rng.choice([*'\\()[]{}|?*+^$/"\n#-,.', "(?x)", "(?!", "::=", "{9999999999}", "\\u", "\\x{", ""])
        text = text[:at] + insert + text[at + rng.randint(0, 1) :]
    return text


def gbnf(rng):
    """A grammar without recursion, and a regex that means the same."""
    rules = []

    def item(depth):
        if depth and rng.random() < 0.5:
            joiner = rng.choice(["", "|"])
            parts = [item(depth - 1) for _ in range(rng.randint(1, 3))]
            source = "(" + f" {joiner} ".join(each for each, _ in parts) + ")"
            pattern = "(" + joiner.join(each for _, each in parts) + ")"
            if rng.random() < 0.5:
                rules.append(f"rule-{len(rules)} ::= {source}")
                source = f"rule-{len(rules) - 1}"
            repeat = rng.choice(["", "?", "{2}"])
        else:
            text = rng.choice(NAMES)
            literal = json.dumps(text, ensure_ascii=False), f"({re.escape(text)})"
            source, pattern = rng.choice([literal, ("[a-c]",) * 2, (r"[^a\]]",) * 2, (".", "(?s:.)")])
            repeat = rng.choice(["", "", "?", "*", "+", "{1,2}"])
        return source + repeat, pattern + repeat

    source, pattern = item(2)
    return "\n".join([f"root ::= {source}", *rules]), pattern


def costly(rng):
    """The fields of a `Constraint` that is built to be expensive, and is within the limits on size."""
    count = int(10 ** rng.uniform(1, 4.5))
    piece = rng.choice(
        ["a?", "(a|aa)", "(a|)", ".*a", ".+", r"\p{L}?", "(a?b?)*", "[ab]{0,9}", "(a*b?){2}", regex(rng)]
    )
    run = "^xy[cd]" + piece * min(count * 3, 400_000 // len(piece))
    levels = rng.randint(5, 40)
    doubling = "".join(f"r{level} ::= r{level + 1} r{level + 1}\n" for level in range(levels))
    leaf = rng.choice(['"x"', '"x"?', "[a-z]*", '"x" | "x" r0'])
    pair = {
        str(level): {rng.choice(["allOf", "anyOf", "prefixItems"]): [{"$ref": f"#/$defs/{level + 1}"}] * 2}
        for level in range(levels)
    }
    return rng.choice(
        [
            {"regex": run[:16_000]},
            {"regex": f"[ab](({piece}){{{count}}}){{{count}}}"},
            {"regex": f"(?s:.*)[a-m](?s:.){{{levels}}}Z"},
            {"schema": {"type": "string", "pattern": run}},
            {"schema": {"anyOf": [{"pattern": f"^{number}" + piece * 300} for number in range(levels)]}},
            {"schema": {"allOf": [{"pattern": regex(rng)} for _ in range(levels)]}},
            {"schema": {"required": [str(number) for number in range(count)]}},
            {"schema": {"patternProperties": {f"^{number}x": {} for number in range(count // 4)}}},
            {"schema": {"properties": {f"k{number}": {"type": "null"} for number in range(count // 4)}}},
            {"schema": {"type": "array", rng.choice(["minItems", "maxItems"]): count**2}},
            {"schema": {"type": "string", "minLength": count, "maxLength": count**2}},
            {"schema": {"const": "word " * count * 3}},
            {"schema": {"enum": [rng.random() for _ in range(count // 2)]}},
            {"schema": {"oneOf": [{"const": [str(number)]} for number in range(count // 4)]}},
            {"schema": {"$ref": "#/$defs/0", "$defs": pair | {str(levels): schema(rng)}}},
            {"choices": ["a" * (number % 30) + str(number) for number in range(count // 2)]},
            {"ebnf": f"root ::= [ab] r0\n{doubling}r{levels} ::= {leaf}"},
            {"ebnf": f"root ::= {'root ' * rng.randint(2, 4)}| [a-z]"},
            {"ebnf": 'root ::= "a" (root | [a-z]?)' + f"{{0,{count}}}"},
            {
                "ebnf": "root ::= r0\n"
                + "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(count // 2))
                + f'r{count // 2} ::= "b"'
            },
        ]
    )
