from collections import Counter
from types import SimpleNamespace

import pytest

from raydeploy.cluster.messages import Destination
from raydeploy.cluster.router import Homes, Load, _best_suited

IDLE = Load(0, 128)


def test_api_replicas_agree_on_a_new_conversations_home_and_spread_them_evenly():
    loads = dict.fromkeys("abcd", IDLE)
    conversations = [b"%d" % number for number in range(1000)]
    homes = [Homes().choose(each, loads) for each in conversations]
    assert homes == [Homes().choose(each, dict.fromkeys("dcba", IDLE)) for each in conversations]
    assert min(Counter(homes).values()) > 200


def test_a_conversation_stays_when_engines_are_added_and_moves_when_its_own_is_gone():
    homes = Homes()
    homes.remember(b"chat", "a")
    assert homes.choose(b"chat", dict.fromkeys("abcdefgh", IDLE)) == "a"
    assert homes.choose(b"chat", {"b": IDLE}) == "b"


@pytest.mark.parametrize(
    ("home", "other", "slots", "chosen"),
    [
        (8, 0, 128, "home"),
        (9, 0, 128, "other"),
        (90, 60, 128, "home"),
        (91, 60, 128, "other"),
        (4, 3, 4, "other"),
        (6, 4, 4, "home"),
    ],
)
def test_only_overload_sends_a_conversation_elsewhere(home, other, slots, chosen):
    homes = Homes()
    homes.remember(b"chat", "home")
    assert homes.choose(b"chat", {"home": Load(home, slots), "other": Load(other, slots)}) == chosen


def test_a_reply_waits_for_its_restarting_engine_rather_than_go_to_other_weights():
    def engine(weights_id, restarting):
        return SimpleNamespace(routing_stats={"model": "m", "weights_id": weights_id, "restarting": restarting})

    restarting = engine("old", True)
    working = engine("old", False)
    other = engine("new", False)
    begun = Destination("m", None, weights_id="old")
    assert _best_suited([restarting, working, other], begun) == [working]
    assert _best_suited([restarting, other], begun) == [restarting]
    assert _best_suited([other], begun) == [other]
    assert _best_suited([restarting, other], Destination("m", None)) == [other]
