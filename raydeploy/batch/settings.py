"""The flags that only `outrider batch` has."""

from dataclasses import dataclass

from engine.config import Settings, setting
from engine.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Settings):
    input_file: str | None = setting(
        None, "JSON Lines file of requests, in OpenAI's batch format (required).", aliases=("input",)
    )
    output_file: str | None = setting(
        None, "File for the results (required). The same command again resumes from it.", aliases=("output",)
    )
    retry_failed: bool = setting(False, "Remove the error lines from the output file, and run their requests again.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.input_file or not self.output_file:
            raise ConfigError("name the file of requests with --input-file, and one for the results with --output-file")
