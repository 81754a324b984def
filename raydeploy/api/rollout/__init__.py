"""Replacing and stopping replicas without losing requests.

Serve updates the `api` and `engine` deployments independently, but an API replica can use only engines of its own
model, because it tokenizes for them. These modules keep the two in step:

- `order`: a new engine starts only if its API replicas can, and those take traffic only once the engine runs.
- `handover`: an old API replica whose engines have gone passes its waiting requests to a new one.
- `drain`: at shutdown, the API replicas finish their requests before the engines are stopped.
- `state`: what Serve and the engines say about the rollout.
"""
