"""Logits processing and Gumbel-max sampling."""
