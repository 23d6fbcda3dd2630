"""The paper's bounds on depth and VC dimension (Theorems 5 to 7).

The formulas of Theorems 5 and 6 are our reading, as our copy of the paper lacks them. Their inputs
are usually counted on finite samples, too. What those two functions return is therefore an
estimate of a bound, and guarantees nothing about a network.
"""

import math

from orbitlib.errors import InputError, check_integer


def depth_lower_bound(complexity: float, entropy: float) -> float:
    """Estimate the layers needed to separate a sample: D ≥ complexity / entropy (Theorem 5).

    `complexity` is in bits, from `epsilon_complexity`, and `entropy` in bits per layer. The theorem
    assumes that the last layer's output has an `affine_margin` of ε. The result is not rounded.
    It is 0 for a sample without complexity, and otherwise inf for layers without entropy.
    """
    _check_bits("complexity", complexity)
    _check_bits("entropy", entropy)
    if complexity == 0:
        return 0.0
    return complexity / entropy if entropy > 0 else math.inf


def vc_upper_bound(depth: int, entropy: float) -> float:
    """Estimate the most points that networks can shatter: d_VC ≤ D · H_e (Theorem 6).

    `entropy` is H_e in bits per layer, from `ensemble_entropy` at the ε of the networks' margin.
    Shattering m points takes 2^m distinct paths, and there are 2^(D·H_e). An H_e counted on M
    networks gives at most log₂ M, which can be far below the VC dimension of their architecture.
    """
    check_integer("depth", depth, 1)
    _check_bits("entropy", entropy)
    return float(depth * entropy)


def vc_lower_bound(depth: int) -> int:
    """Return D + 3, the points that Theorem 7 says D tanh layers and a linear classifier shatter.

    The paper argues in the plane, so the layers need a width of at least 2. The value is the
    paper's statement: our copy lacks the proof, and no shattering network is built here.
    """
    return check_integer("depth", depth, 1) + 3


def _check_bits(name: str, bits: float) -> None:
    if not 0 <= bits < math.inf:
        raise InputError(f"{name}: {bits} cannot be used. Give a finite number of bits, 0 or more.")
