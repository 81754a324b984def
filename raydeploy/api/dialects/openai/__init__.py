"""OpenAI's chat and completions APIs, with the extensions of vLLM and SGLang."""
