"""3x3 convolution with fewer multiplications: Winograd's F(m x m, 3 x 3), for m of 2, 3 or 4.

    y = A (sum over the channels of (G w G') * (B x B')) A'

for each tile `y` of m x m outputs and the (m + 2) x (m + 2) inputs `x` under it. The sum is one GEMM for each
of the (m + 2)^2 *positions*. At m = 4 that takes a quarter of the multiplications, and four times the weights.
"""
