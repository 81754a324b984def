"""Matrix products, with the norm, activation and residual fused in where that pays."""
