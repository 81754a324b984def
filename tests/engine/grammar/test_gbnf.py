import json

import pytest

from engine.errors import RequestError

JSON = r"""
root   ::= value
value  ::= object | array | string | number | "true" | "false" | "null"
object ::= "{" ws ( string ":" ws value ("," ws string ":" ws value)* )? "}"
array  ::= "[" ws (
    value ("," ws value)*   # a rule may span lines
  )? "]"
string ::= "\"" ( [^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}) )* "\""
number ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)?
ws     ::= | " "
"""


def test_a_recursive_grammar_is_enforced(checker):
    grammar = checker.build(ebnf=JSON)
    assert checker.allows(grammar, json.dumps({"a": [1, -2.5, {"b": "é\n"}], "c": None}))
    assert not checker.allows(grammar, "[1,]")
    for text in checker.texts(grammar, 20):
        json.loads(text)


@pytest.mark.parametrize(
    ("source", "allowed", "forbidden"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= ("a" | "ab") "bc"', "abc", "ac"),
        ("root ::= . .", "a\n", "a"),
        (r'root ::= "\u00e9\x41\U0001F600"', "éA😀", "e"),
        (r"root ::= [\]^&/-]+ [^a-y]", "]^&/-z", "]a"),
        ('root ::= "a"{2} "b"{1,} "c"{0} ""', "aabb", "aabc"),
        ('\ufeffroot ::= "a" # one\r\n\r\n  | my-rule\r\nmy-rule ::= "#"\r\nmy_rule ::= "c"', "#", "c"),
        ('root ::= root "+" root | start\nstart ::= [0-9]', "1+2+3", "1+"),
        ('root ::= "(" root ")" |', "(())", "(()"),
    ],
)
def test_the_notation_means_what_it_does_in_llama_cpp(checker, source, allowed, forbidden):
    grammar = checker.build(ebnf=source)
    assert checker.allows(grammar, allowed)
    assert not checker.allows(grammar, forbidden)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "no rule named root"),
        ('start: "a"', "line 1: expected a rule"),
        ('root ::= "a"\nb ::= "c', "line 2: this is not GBNF"),
        ("root ::= absent", "'absent' is used but not defined"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('root ::= ("a"', "unclosed"),
        ('root ::= "a")', "never opened"),
        ("root ::= *", "repetition must follow"),
        (r'root ::= "\q"', "not an escape"),
        (r'root ::= "\ud800"', "not a character"),
        ('root ::= "a" root', "never ends"),
        ('root ::= "a"{3,2}', ""),
        ("root ::= [z-a]", ""),
        ("root ::= " + "(" * 5000, "the limit is"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_cause(checker, source, reason):
    with pytest.raises(RequestError, match=f"field cannot be enforced: .*{reason}"):
        checker.build(ebnf=source)


def test_rules_that_double_forced_text_cost_no_more_for_it(checker):
    doubling = "".join(f"r{level} ::= r{level + 1} r{level + 1}\n" for level in range(12))
    grammar = checker.build(ebnf=f'root ::= [ab] r0\n{doubling}r12 ::= "{"x" * 100}" never{{0}}\nnever ::= "y" never?')
    matcher = checker.vocabulary.compile(grammar)
    matcher.consume_tokens(checker.vocabulary.tokenizer.tokenize_str("a"))
    assert not matcher.is_error()
    assert matcher.compute_ff_tokens() == []
