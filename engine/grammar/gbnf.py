"""Translates GBNF, the notation of llama.cpp and of SGLang's `ebnf` field, into llguidance's Lark.

llguidance ships a converter, but it changes what some grammars mean: its `.` matches no line break, it misreads
`\\u00e9`, and it cuts every grammar into greedy lexemes. Here a grammar without recursion becomes one regex.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from engine.grammar.errors import UnenforceableError
from engine.grammar.regex import CHARACTER, EMPTY, Chain

_TOKEN = re.compile(
    r"(?P<space>[\s\ufeff]+|#[^\r\n]*)"
    r"|(?P<definition>[\w-]++)\s*::="
    r"|(?P<name>[\w-]+)"
    r'|(?P<literal>"(?:\\.|[^"\\])*+")'
    r"|(?P<set>\[(?:\\.|[^\]\\])*+\])"
    r"|(?P<repeat>[?*+]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})"
    r"|(?P<sign>[()|.])",
    re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "0": "\0"}
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_MAX_NESTING = 24
"""llguidance's own limit is a little higher."""


@dataclass(frozen=True)
class _Text:
    lark: str
    """A string or a regex."""
    chain: Chain = CHARACTER


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass(frozen=True)
class _Repeat:
    item: "_Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class _Group:
    alternatives: list[list["_Node"]]


_Node = _Text | _Reference | _Repeat | _Group


@dataclass(frozen=True)
class Translation:
    lark: str
    optional_pairs: int
    recursive: bool


def translate(source: str) -> Translation:
    rules = _parse(source)
    if "root" not in rules:
        raise UnenforceableError("the grammar has no rule named root")
    return _Writer(rules).translate()


def _parse(source: str) -> dict[str, _Group]:
    rules: dict[str, _Group] = {}
    groups: list[_Group] = []  # the rule being read, and then the parentheses that are open in it
    position = 0

    def error(problem: str) -> UnenforceableError:
        line = source.count("\n", 0, position) + 1
        return UnenforceableError(f"line {line}: {problem}, at {source[position : position + 20]!r}")

    while position < len(source):
        match = _TOKEN.match(source, position)
        if match is None:
            raise error("this is not GBNF")
        token = match[0]
        if match["definition"]:
            if len(groups) > 1:
                raise error("the rule before has an unclosed parenthesis")
            if match["definition"] in rules:
                raise error("this rule is defined twice")
            groups = [_Group([[]])]
            rules[match["definition"]] = groups[0]
        elif match["space"]:
            pass
        elif not groups:
            raise error("expected a rule, such as root ::= ...")
        elif token == "|":
            groups[-1].alternatives.append([])
        elif token == "(":
            if len(groups) > _MAX_NESTING:
                raise error(f"parentheses are nested too deeply; the limit is {_MAX_NESTING}")
            group = _Group([[]])
            groups[-1].alternatives[-1].append(group)
            groups.append(group)
        elif token == ")":
            if len(groups) == 1:
                raise error("this parenthesis was never opened")
            groups.pop()
        elif match["repeat"]:
            items = groups[-1].alternatives[-1]
            if not items or isinstance(items[-1], _Repeat):
                raise error("a repetition must follow a string, a set, a name or parentheses")
            items[-1] = _Repeat(items[-1], *_read_repeat(token))
        else:
            groups[-1].alternatives[-1].append(_Reference(token) if match["name"] else _read_text(token))
        position = match.end()
    if len(groups) > 1:
        raise error("the last rule has an unclosed parenthesis")
    return rules


def _read_repeat(token: str) -> tuple[int, int | None]:
    if token in _REPEATS:
        return _REPEATS[token]
    least, comma, most = token[1:-1].partition(",")
    if not comma:
        return int(least), int(least)
    return int(least), int(most) if most.strip() else None


def _read_text(token: str) -> _Text:
    if token == ".":
        return _Text("/(?s:.)/")
    spellings = _CHARACTER.findall(token[1:-1])
    if token[0] == '"':
        text = "".join(map(_read_character, spellings))
        return _Text(lark_string(text), CHARACTER if text else EMPTY)
    negated = spellings[:1] == ["^"]
    members = spellings[negated:]
    if not members:
        raise UnenforceableError(f"the set {token} is empty")
    pieces = []
    while members:
        is_range = len(members) > 2 and members[1] == "-"
        ends = members[0:3:2] if is_range else members[:1]
        pieces.append("-".join(f"\\x{{{ord(_read_character(each)):x}}}" for each in ends))
        del members[: 3 if is_range else 1]
    return _Text(f"/[{'^' * negated}{''.join(pieces)}]/")


def _read_character(spelling: str) -> str:
    if len(spelling) == 1:
        return spelling
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise UnenforceableError(f"{spelling} is not a character")
        return chr(code)
    if spelling[1].isalnum() and spelling[1] not in _ESCAPES:
        raise UnenforceableError(f"{spelling} is not an escape in GBNF")
    return _ESCAPES.get(spelling[1], spelling[1])


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _references(node: _Node) -> Iterator[str]:
    if isinstance(node, _Reference):
        yield node.name
    elif isinstance(node, _Repeat):
        yield from _references(node.item)
    elif isinstance(node, _Group):
        for items in node.alternatives:
            for item in items:
                yield from _references(item)


class _Writer:
    """Whatever reaches no recursive rule is written as a terminal, which llguidance's lexer matches quickly."""

    def __init__(self, rules: dict[str, _Group]) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._needs: dict[str, set[str]] = {}  # for each rule that root reaches, the rules that it names
        self._users: dict[str, list[str]] = defaultdict(list)
        self._terminals: dict[str, Chain] = {}
        self._lines: list[str] = []
        self._optional_pairs = 0

    def translate(self) -> Translation:
        self._find_used_rules()
        self._find_terminals()
        self._check_that_rules_end()
        for name in self._needs:
            body = self._write(self._rules[name], in_terminal=name in self._terminals)
            self._lines.append(f"{self._name(name)}: {body}")
        start = self._write(_Reference("root"), in_terminal=False)
        lark = "\n".join([f"start: {start}", *self._lines])
        return Translation(lark, self._optional_pairs, recursive="root" not in self._terminals)

    def _find_used_rules(self) -> None:
        pending = ["root"]
        while pending:
            name = pending.pop()
            if name not in self._rules:
                raise UnenforceableError(f"the rule {name!r:.60} is used but not defined")
            if name not in self._needs:
                self._needs[name] = set(_references(self._rules[name]))
                for needed in sorted(self._needs[name]):
                    self._users[needed].append(name)
                    pending.append(needed)

    def _find_terminals(self) -> None:
        unsettled = {name: len(needed) for name, needed in self._needs.items()}
        ready = [name for name, count in unsettled.items() if not count]
        while ready:
            name = ready.pop()
            self._terminals[name] = self._chain(self._rules[name])
            for user in self._users[name]:
                unsettled[user] -= 1
                if not unsettled[user]:
                    ready.append(user)

    def _check_that_rules_end(self) -> None:
        """In a rule such as `a ::= "x" a`, the model would be held until it ran out of tokens."""
        ending = set(self._terminals)

        def can_end(node: _Node) -> bool:
            if isinstance(node, _Reference):
                return node.name in ending
            if isinstance(node, _Repeat):
                return node.least == 0 or can_end(node.item)
            return isinstance(node, _Text) or any(all(map(can_end, items)) for items in node.alternatives)

        pending = list(self._needs)
        while pending:
            name = pending.pop()
            if name not in ending and can_end(self._rules[name]):
                ending.add(name)
                pending += self._users[name]
        if endless := self._needs.keys() - ending:
            raise UnenforceableError(f"nothing satisfies the rule {min(endless)!r:.60}, which never ends")

    def _chain(self, node: _Node) -> Chain:
        if isinstance(node, _Text):
            return node.chain
        if isinstance(node, _Reference):
            return self._terminals[node.name]
        if isinstance(node, _Repeat):
            chain = self._chain(node.item)
            return chain if node.least else chain.either(EMPTY)
        sequences = (reduce(Chain.then, map(self._chain, items), EMPTY) for items in node.alternatives)
        return reduce(Chain.either, sequences)

    def _name(self, rule: str) -> str:
        return f"{'RULE' if rule in self._terminals else 'rule'}{self._numbers[rule]}"

    def _write(self, node: _Node, in_terminal: bool) -> str:
        if isinstance(node, _Text):
            return node.lark
        if not in_terminal and all(name in self._terminals for name in _references(node)):
            self._optional_pairs += self._chain(node).pairs
            body = self._write(node, in_terminal=True)
            name = f"PART{len(self._lines)}"
            self._lines.append(f"{name}: {body}")
            return name
        if isinstance(node, _Reference):
            return self._name(node.name)
        if isinstance(node, _Repeat):
            if node.most == 0:
                return '""'
            return f"{self._write(node.item, in_terminal)}{{{node.least},{'' if node.most is None else node.most}}}"
        sequences = (" ".join(self._write(item, in_terminal) for item in items) for items in node.alternatives)
        return "(" + " | ".join(sequence or '""' for sequence in sequences) + ")"
