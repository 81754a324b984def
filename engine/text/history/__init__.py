"""From the history that a client sends to messages that the model's chat template renders in full."""
