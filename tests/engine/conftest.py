import pytest

from tests.engine.support import make_llm, tokens_of
from tests.tiny import save_tiny_draft

TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}
METHODS = {
    "eagle3": ("eagle3", {}),
    "eagle3 tree": ("eagle3", TREE),
    "eagle": ("eagle", {}),
    "eagle tree": ("eagle", TREE),
    "dflash": ("dflash", {}),
    "ngram": (None, {"speculative_algorithm": "ngram"}),
}


def methods(*slow):
    """Each method, as a parameter. `make test` has trees with EAGLE-3 only, since both EAGLE kinds share their code."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in ("eagle tree", *slow))) for name in METHODS]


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
    draft = algorithm and save_tiny_draft(tmp_path_factory.mktemp("draft"), tiny_model, algorithm)

    def make(**fields):
        return make_llm(tiny_model, draft, **options | fields)

    return make


@pytest.fixture(scope="session")
def drafted(speculate):
    return speculate()
