import json
import runpy

import pytest

from engine.text import Tokenizer
from engine.text.kimi_tools import prepare_tools
from tests.engine.text.replies import WRITE
from tests.engine.text.samples import NOTHING, PERSON, WEATHER
from tests.environments import python_with

TEMPLATE = "<|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools | tojson }}"
NESTED = {
    "type": "object",
    "properties": {
        "rows": {"type": "array", "items": PERSON | {"description": "One\n\nperson"}, "minItems": 1},
        "scores": {"type": "object", "additionalProperties": {"type": "number"}, "default": {"é": 1}},
        "loud": {"type": "boolean", "default": True},
        "anything": {},
        "free": True,
        "level": {"enum": [1, None, "max"], "description": "How much"},
        "list": {"type": "array"},
        "mixed": {"type": ["integer", "object", "array", "null"]},
    },
    "required": ["scores"],
    "additionalProperties": True,
}
TREE = {"type": "object", "properties": {"z": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#"}}}}


def offer(parameters, **fields):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


def shown(model, tools):
    prompt = Tokenizer(model, TEMPLATE).render_chat([{"role": "user", "content": "Hi"}], tools)
    return prompt.partition("<|im_middle|>")[2]


def test_a_template_gets_the_tools_as_typescript(tiny_model):
    assert shown(tiny_model, [offer(PERSON | {"required": ["name"]}, description="Greets")]) == (
        "# Tools\n\n## functions\nnamespace functions {\n// Greets\ntype f = (_: {\n  // pattern: ^[a-z]{3,20}$\n"
        "  name: string,\n  adult?: boolean,\n  [k: string]: never\n}) => any;\n}\n"
    )


@pytest.mark.parametrize("schema", [{"oneOf": [{}]}, {"$ref": "#/definitions/x"}, {"anyOf": 3}, "string"], ids=str)
def test_a_schema_that_typescript_cannot_express_is_shown_as_sorted_json(tiny_model, schema):
    tools = [offer({"type": "object", "properties": {"x": schema}})]
    assert shown(tiny_model, tools) == json.dumps(tools, sort_keys=True)


@pytest.mark.slow
def test_declarations_equal_those_of_tinker_cookbooks_copy_of_kimis_code():
    environment = python_with("tinker-cookbook", "--no-deps", "tinker-cookbook==0.6.1").parents[1]
    (path,) = environment.glob("lib/*/site-packages/tinker_cookbook/renderers/kimi_k2_5_tool_declaration_ts.py")
    declare = runpy.run_path(str(path))["encode_tools_to_typescript_style"]
    tools = [offer(each, description="A\nB") for each in (WEATHER, WRITE, PERSON, NOTHING, NESTED, TREE, None)]
    ordered, variables = prepare_tools(tools)
    assert variables == {"tools_ts_str": declare(ordered)}
