"""Multi-head latent attention (MLA), and the sparse attention that is built on it."""
