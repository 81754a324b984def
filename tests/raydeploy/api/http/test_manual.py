"""The API's manual and the official client, against the fields that the routes read."""

import pytest
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from raydeploy.api.dialects.agents import AgentBody
from raydeploy.api.dialects.anthropic.body import MessagesBody
from raydeploy.api.dialects.openai.base import StreamOptions
from raydeploy.api.dialects.openai.chat import ChatBody
from raydeploy.api.dialects.openai.completions import CompletionBody
from raydeploy.api.dialects.responses.body import ResponsesBody
from raydeploy.api.dialects.sampling import Sampling, StructuredOutputs
from raydeploy.api.dialects.sglang import GenerateBody, GenerateSampling
from raydeploy.api.dialects.tokens import DetokenizeBody, TokenizeBody
from raydeploy.api.http.shapes import AbortBody
from tests.raydeploy.processes import ROOT

KINDS = {
    each.__name__: each
    for each in (
        ChatBody,
        CompletionBody,
        StreamOptions,
        StructuredOutputs,
        GenerateBody,
        GenerateSampling,
        AbortBody,
        TokenizeBody,
        DetokenizeBody,
    )
}


@pytest.mark.parametrize("name", KINDS)
def test_the_manual_lists_every_field_as_supported_refused_or_ignored(name):
    kind = KINDS[name]
    manual = (ROOT / "docs" / "api.md").read_text()
    supported, _, rest = manual.partition("## Fields that are refused or ignored")
    rows = [line.split("|") for line in rest.partition("\n## ")[0].splitlines() if line.startswith("|")]
    refused, ignored = ("".join(row[column] for row in rows) for column in (2, 3))
    for fields, text in ((kind.__struct_fields__, supported), (kind.unsupported, refused), (kind.ignored, ignored)):
        assert [field for field in fields if f"`{field}`" not in text] == []


@pytest.mark.parametrize("kind", [AgentBody, ResponsesBody, MessagesBody])
def test_the_agents_page_lists_every_field_of_its_own(kind):
    manual = (ROOT / "docs" / "agents.md").read_text()
    own = {*kind.__struct_fields__, *kind.unsupported} - {*Sampling.__struct_fields__, *Sampling.unsupported}
    assert [field for field in own if f"`{field}`" not in manual] == []


@pytest.mark.slow  # a new release of the client may add a field at any time
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (ChatParams, ChatBody),
        (CompletionParams, CompletionBody),
        (ChatCompletionStreamOptionsParam, StreamOptions),
    ],
)
def test_every_field_of_the_official_client_is_known(theirs, ours):
    assert set(theirs.__annotations__) <= {*ours.__struct_fields__, *ours.unsupported, *ours.ignored}
