"""Matrix products with quantised weights, for dense layers and for experts.

A checkpoint's reader hands one rank's share to `fp8.pack_fp8` or `four_bit.pack_four_bit`. The packed weight then goes
to `linear.quantized_linear` or `experts.quantized_experts`.
"""
