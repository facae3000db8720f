"""A convolution, a depthwise one and perhaps a pointwise one as one kernel, whose wide tensors never reach memory."""
