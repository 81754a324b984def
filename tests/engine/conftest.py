import pytest

from tests.engine.drafts.variants import save_draft
from tests.engine.support import make_llm, tokens_of

TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}
METHODS = {
    "eagle3": ("eagle3", {}),
    "eagle3 tree": ("eagle3", TREE),
    "eagle": ("eagle", {}),
    "eagle tree": ("eagle", TREE),
    "dflash": ("dflash", {}),
    "dflash2": ("dflash2", {}),
    "dspark": ("dspark", {}),
    "dflash tree": ("dflash", TREE),
    "dflash2 tree": ("dflash2", TREE),
    "dspark tree": ("dspark", TREE),
    "dflash2 tree with suffix": ("dflash2", TREE | {"speculative_suffix_min_match": 1}),
    "eagle3 with suffix": ("eagle3", {"speculative_suffix_min_match": 1}),
    "ngram": (None, {"speculative_algorithm": "ngram"}),
    "suffix": (None, {"speculative_algorithm": "suffix", "speculative_num_steps": 7}),
}
# These share most of their code with another method, so `make test` has only their own tests.
VARIANTS = tuple(name for name in METHODS if name not in ("eagle3", "eagle3 tree", "eagle", "dflash", "ngram"))


def methods(*slow):
    """Each method, as a parameter."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in (*VARIANTS, *slow))) for name in METHODS]


@pytest.fixture(scope="session")
def plain(tiny_model):
    return make_llm(tiny_model)


@pytest.fixture(scope="session")
def plain_tokens(plain):
    """Decodes each batch once, for all the draft methods that are compared with it."""
    known = {}

    def generate(prompts, params):
        if (key := repr((prompts, params))) not in known:
            known[key] = tokens_of(plain.generate(prompts, params))
        return known[key]

    return generate


@pytest.fixture(scope="session", params=methods())
def speculate(request, tiny_model, tmp_path_factory):
    """Makes engines for the tiny model, with each draft method in turn."""
    algorithm, options = METHODS[request.param]
    draft = algorithm and save_draft(tmp_path_factory.mktemp("draft"), tiny_model, algorithm)

    def make(**fields):
        return make_llm(tiny_model, draft, **options | fields)

    return make


@pytest.fixture(scope="session")
def drafted(speculate):
    return speculate()
