"""Paged attention, RoPE, and the mapping of tokens to their places in the KV cache."""
