import copy
import math
import pickle
from dataclasses import asdict, replace

import msgspec
import pytest
import yaml

from engine import EngineConfig
from engine.config import Default, flag
from engine.train import TrainConfig
from tests.engine.support import refusal


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("model", " ", "a Hugging Face name or a folder"),
        ("dtype", "int8", "use one of auto, float32, bfloat16, float16"),
        ("device", "tpu", "use one of auto, cuda, cpu"),
        ("speculative_algorithm", "medusa", "eagle3"),
        ("speculative_num_steps", 0, "at least 1"),
        ("speculative_num_steps", 64, "one less"),
        ("speculative_num_steps", "4", "Expected `int"),
        ("speculative_num_draft_tokens", 1, "at least 2"),
        ("speculative_num_draft_tokens", 65, "at most 64"),
        ("speculative_eagle_topk", 0, "at least 1"),
        ("speculative_taps", "1,2", "Expected `array"),
        ("speculative_adaptive", "no", "Expected `bool`"),
        ("context_length", 1, "at least 2"),
        ("mem_fraction_static", 0, "above 0 and at most 1"),
        ("mem_fraction_static", 85, "above 0 and at most 1"),
        ("mem_fraction_static", math.nan, "above 0 and at most 1"),
        ("max_total_tokens", 0, "at least 1"),
        ("page_size", 24, "a power of two"),
        ("page_size", True, "Expected `int`"),
        ("chunked_prefill_size", 0, "-1 for no limit"),
        ("max_running_requests", 0, "at least 1"),
        ("max_queued_requests", -1, "at least 0"),
    ],
)
def test_a_bad_value_names_its_flag_and_what_is_allowed(name, value, advice):
    with refusal(flag(name), advice):
        EngineConfig(**{name: value})


def test_flags_that_contradict_each_other_are_refused():
    with refusal("--speculative-num-steps 3 verifies 4 rows, not --speculative-num-draft-tokens 6"):
        EngineConfig(speculative_num_steps=3, speculative_num_draft_tokens=6)
    for algorithm in ("NONE", "ngram"):
        with refusal("takes no --speculative-draft-model-path"):
            EngineConfig(speculative_algorithm=algorithm, speculative_draft_model_path="draft")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"out": None}, "--out is required"),
        ({"algorithm": "eagle"}, "use one of eagle3, dflash"),
        ({"prompts": ""}, "--prompts is empty"),
        ({"minutes": 0}, "--minutes must be above 0"),
        ({"minutes": math.inf}, "--minutes must be above 0"),
        ({"seed": 2**32}, "--seed must be below"),
        ({"algorithm": "dflash", "block_size": 65}, "--block-size can be at most 64"),
        ({"algorithm": "dflash", "borrow_head": True}, "--borrow-head is for --algorithm eagle3"),
        ({"num_layers": 2}, "--num-layers is for --algorithm dflash"),
        ({"algorithm": "dflash", "selector_rank": 8}, "--selector-rank is for --algorithm dflash2"),
    ],
)
def test_a_bad_training_setting_is_refused(fields, message):
    with refusal(message):
        TrainConfig(**{"out": "draft"} | fields)


def test_settings_dump_as_plain_values_and_copies_remember_what_was_left_to_the_engine():
    config = EngineConfig()
    assert yaml.safe_load(yaml.safe_dump(asdict(config)))["max_running_requests"] == 128
    assert EngineConfig(**msgspec.json.decode(msgspec.json.encode(asdict(config)))) == config
    for twin in (copy.deepcopy(config), pickle.loads(pickle.dumps(config)), replace(config, page_size=8)):
        assert isinstance(twin.max_running_requests, Default)
