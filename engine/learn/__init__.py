"""`--speculative-learn`: trains the draft on the requests that the engine serves. `learner.py` ties it together."""
