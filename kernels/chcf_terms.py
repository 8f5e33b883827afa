"""One behaviour's terms of the CHCF loss over a tile of pairs.

    term = λ g((S − R)₊)  if the pair is observed, else  λ w g((R − α S)₊),    S = H Gᵀ

Observed pairs are selected inside the tile. Adding them as negatives and subtracting them later
would cancel every digit under the exponential penalty.
"""

import triton
import triton.language as tl


@triton.jit
def compute_terms(
    scores: tl.tensor,
    bound: tl.tensor,
    is_observed: tl.tensor,
    positive_weight: tl.tensor,
    negative_weight: tl.tensor,
    PENALTY: tl.constexpr,
    USE_HINGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The terms, and their derivatives by `scores`, which are 0 at the kink. `bound` is S or α S.

    The square's derivative is halved, which saves a product per pair: see `get_derivative_scale`.
    """
    violation = scores - bound
    if USE_HINGE:
        violation = tl.where(is_observed, tl.minimum(violation, 0.0), tl.maximum(violation, 0.0))
    weight = tl.where(is_observed, positive_weight, negative_weight)
    if PENALTY == "square":
        derivative = weight * violation
    else:
        derivative = tl.where(violation > 0, weight, tl.where(violation < 0, -weight, 0.0))
    if PENALTY == "exp":
        x = tl.abs(violation)
        power = tl.exp(x)
        # Near 0, subtracting 1 from the power would cancel most digits.
        series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
        terms = weight * tl.where(x < 0.25, series, power - 1)
        derivative *= power
    else:
        terms = derivative * violation
    return terms, derivative


def get_derivative_scale(penalty: str) -> float:
    """The factor that the derivatives of `compute_terms` lack."""
    return 2.0 if penalty == "square" else 1.0
