"""Engines that learn, and traffic for them."""

from engine.learn import learner, recorder, training
from tests.engine.support import accepted, greedy, make_llm, random_prompts


def hurry(patch=setattr):
    patch(learner, "_UPDATES_PER_TRIAL", {"cpu": 3, "cuda": 8})
    patch(recorder, "_MIN_RECORDINGS_PER_SECOND", 1e6)  # so that the sample does not depend on the machine's speed
    patch(training, "_AVERAGE_WEIGHT", 0.5)
    patch(learner, "_MAX_TRIAL_BATCHES", {"cpu": 2, "cuda": 2})


def swap_often(patch=setattr):
    """After every update, whether or not the draft is better."""
    hurry(patch)
    patch(learner, "_UPDATES_PER_TRIAL", {"cpu": 1, "cuda": 1})
    patch(learner, "_MIN_GAIN", -2)


def make_learner(model, draft=None, **fields):
    return make_llm(model, draft, **{"speculative_learn": True, "speculative_learn_tokens": 32768} | fields)


def serve(llm, seed=0, **params):
    """Enough for training to begin."""
    return llm.generate(random_prompts(*[6] * 16, seed=seed), greedy(160 if is_on_gpu(llm) else 72, **params))


def is_on_gpu(llm):
    return llm.shard.device.type == "cuda"


def run_trials(llm, count):
    def num_trials():
        stats = llm.shard.learner.stats()
        return stats.accepted + stats.rejected + stats.failed

    goal = num_trials() + count
    while num_trials() < goal:
        if not llm.shard.learner.use_idle_time():
            serve(llm, seed=goal + num_trials())
    return llm.shard.learner.stats()


def unseen(llm):
    """The tokens of some requests that are never learned from, and how many drafts they accept."""
    llm.step()  # any swap comes before their prefill
    llm.scheduler.flush_cache()
    completions = llm.generate(random_prompts(*[9] * 8, seed=99), greedy(24, learn=False))
    return [each.token_ids for each in completions], accepted(completions)
