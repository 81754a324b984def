"""`outrider serve` with its default model and draft, through the official client."""

import openai

from engine.config import DEFAULT_MODEL
from tests.raydeploy.processes import Server


def test_the_default_model_streams_a_chat_with_its_bundled_draft_and_stops_on_ctrl_c():
    with (
        Server("--no-speculative-adaptive") as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client,
    ):
        server.ready()
        assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]

        def ask(question, **fields):
            messages = [{"role": "user", "content": question}]
            with client.chat.completions.stream(
                model="default", messages=messages, temperature=0, stream_options={"include_usage": True}, **fields
            ) as stream:
                return stream.get_final_completion()

        answer = ask("What is the capital of France? Answer in one sentence.", max_tokens=200)
        assert "Paris" in answer.choices[0].message.content
        assert "<|" not in answer.choices[0].message.content
        assert answer.choices[0].finish_reason == "stop"

        question = "Explain how a bicycle works."
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 48}
        whole = client.chat.completions.create(model=DEFAULT_MODEL, **body)
        text = whole.choices[0].message.content
        phrase = " ".join(text.split(" ")[8:11])
        assert ask(question, max_tokens=48, stop=phrase).choices[0].message.content == text[: text.index(phrase)]

        server.press_ctrl_c()
        assert server.wait() == 0
        assert "Traceback" not in server.output
        server.assert_left_nothing()
        assert whole.usage.completion_tokens_details.accepted_prediction_tokens > 0
