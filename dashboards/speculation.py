"""The dashboard of draft acceptance and of what speculation gains."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.panels import Panel, board, graph, number, shares
from dashboards.promql import increase, quantiles, rate, ratio, share, total


def speculation() -> Dashboard:
    def tokens_a_round(by: str = "") -> str:
        return ratio(rate("round_tokens_total", by), rate("round_requests_total", by))

    def acceptance(by: str = "", where: str = "") -> str:
        return share(rate("drafts_accepted_total", by, where), rate("drafts_verified_total", by, where))

    by_position = share(increase("drafts_accepted_total", "position"), increase("drafts_verified_total", "position"))
    headline = [
        number("Tokens a round", "For one request. Plain decoding gives 1.", "short", tokens_a_round()),
        number(
            "First draft accepted",
            "How well the draft suits the traffic, whatever the draft length.",
            "percentunit",
            acceptance(where='position="1"'),
        ),
        number(
            "Output from drafts",
            "Accepted drafts, as a share of the tokens of decode rounds.",
            "percentunit",
            share(rate("drafts_accepted_total"), rate("round_tokens_total")),
        ),
        number(
            "Rounds with no drafts",
            "The engine stops drafting when that is faster, as it often is in large batches.",
            "percentunit",
            # The label `depth` is the draft length. With a fixed length, there is no series for 0.
            "1 - " + share(rate("rounds_total", where='depth!="0"'), rate("rounds_total")),
        ),
    ]
    drafts: list[Panel] = [
        shares(
            "Acceptance by position",
            "Over the time shown, best first. A draft is accepted only if all before it are.",
            "{{position}}",
            f"sort_desc({by_position})",
        ),
        graph(
            "Acceptance over time",
            "Of the drafts verified at each position. A gap means that none was.",
            "percentunit",
            {"position {{position}}": acceptance("position")},
        ),
    ]
    sources = [
        graph(
            "Acceptance by source",
            "Of the drafts verified: those of the trained draft, and those of a match in the text.",
            "percentunit",
            {"{{source}}": share(rate("source_accepted_total", "source"), rate("source_verified_total", "source"))},
        ),
        graph(
            "Accepted drafts by source",
            "Tokens a second that each source gives.",
            "short",
            {"{{source}}": rate("source_accepted_total", "source")},
            stacked=True,
        ),
    ]
    length = [
        graph(
            "Spread of draft lengths",
            "Requests a second in decode rounds, by how many of their drafts were verified.",
            "ops",
            {"length {{length}}": rate("draft_lengths_total", "length")},
            stacked=True,
        ),
        graph(
            "Drafts proposed",
            "Decode rounds a second, by the drafts proposed for each request. Only the likeliest are verified.",
            "ops",
            {"length {{depth}}": rate("rounds_total", "depth")},
            stacked=True,
        ),
        graph(
            "Batch size",
            "Requests in a decode round. The draft length tends to fall as this rises.",
            "short",
            {"{{replica}}": ratio(rate("round_requests_total", "replica"), rate("rounds_total", "replica"))},
        ),
    ]
    gain = [
        graph(
            "Tokens a round, by engine",
            "For one request. Speculation is faster if it raises this by a larger factor than the round time.",
            "short",
            {"{{replica}}": tokens_a_round("replica")},
        ),
        graph("Round time", "One decode round, drafting included.", "s", quantiles("round_seconds")),
    ]
    description = "How often drafts are accepted, and what they gain."
    return board("speculation", description, [headline, drafts, sources, length, gain, _learning()])


def _learning() -> list[Panel]:
    return [
        graph(
            "Draft version",
            "Grows with each draft that an engine learns, or loads from a folder.",
            "short",
            {"{{replica}}": total("draft_version", "replica")},
        ),
        graph(
            "Held-out acceptance",
            "With --speculative-learn: the draft's, on recent requests that it was not trained on.",
            "percentunit",
            {"{{replica}}": total("learn_held_out_acceptance", "replica")},
        ),
        graph(
            "Time spent on training",
            "With --speculative-learn. Only the time while busy is limited by --speculative-learn-share.",
            "percentunit",
            {"{{replica}}, {{state}}": rate("learn_seconds_total", "replica, state")},
        ),
    ]
