"""One step of the Kalman filter's covariance recursion.

The observation noise joins the state, as entries n to n + p - 1. Each component of y is then one
noise-free scalar z'x, and conditioning on it is a rank-one update, P - P z z' P / z'Pz. Correlated
or singular noise and missing components need no further code, and no matrix is ever inverted.

That subtraction would lose a digit for every digit by which a diffuse P0 exceeds the noise. So the
covariance is held as `cov` + B'B, where the first `rank` rows of B (`diffuse`) are what is left of
P0's square root. A row joins `cov` only once the data have shrunk it. This is algebra, not a limit:
it is exact for any P0.
"""

import math

from pmc_smc.exact.arrays.short_rows import add_scaled, clear, dot
from pmc_smc.exact.arrays.strided import Array
from pmc_smc.machine.jit import helper, inlined

ROUNDING = 1e-15
_SETTLED = 1e-14  # The relative change below which a recursion is at its fixed point.
_HARMLESS = 1e3  # A diffuse row within this factor of `cov` costs at most three digits.
_DEPENDENT = 1e-8  # A pivot this far below its diagonal entry is too inexact to divide by.

# Row i holds values[k] in columns[k], for k from starts[i] up to starts[i + 1].
Sparse = tuple[Array, Array, Array]


@inlined
def step_operations(n: int, p: int) -> int:
    """Roughly what a step costs with n states and p observed components, when nothing is sparse or steady."""
    return (n + p) ** 3


@helper
def compress(matrix: Array, sparse: Sparse) -> None:
    """List a matrix's nonzero entries: trends, seasons and lags have about two to a row."""
    starts, columns, values = sparse
    count = 0
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            if matrix[i, j] != 0:
                columns[count] = j
                values[count] = matrix[i, j]
                count += 1
        starts[i + 1] = count


@inlined
def row_times(sparse: Sparse, i: int, vector: Array) -> float:
    starts, columns, values = sparse
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * vector[columns[k]]
    return total


@helper
def transform(sparse: Sparse, vector: Array, scratch: Array) -> None:
    """Replace the state's part of `vector` by A times it, and the noise's part by zero."""
    n = len(scratch)
    for i in range(n):
        scratch[i] = row_times(sparse, i, vector)
    for i in range(len(vector)):
        vector[i] = scratch[i] if i < n else 0.0


@helper
def sandwich(sparse: Sparse, cov: Array, half: Array) -> None:
    """Replace the state's block P of `cov` by A P A' and the rest by zero, leaving P A' in `half`."""
    starts, columns, values = sparse
    n = len(half)
    clear(half)
    for i in range(n):
        for k in range(starts[i], starts[i + 1]):
            add_scaled(half[i], values[k], cov[columns[k]], n)
    for i in range(n):
        for j in range(i):
            half[i, j], half[j, i] = half[j, i], half[i, j]
    clear(cov)
    for i in range(n):
        for k in range(starts[i], starts[i + 1]):
            add_scaled(cov[i], values[k], half[columns[k]], i + 1)
        for j in range(i):
            cov[j, i] = cov[i, j]


@helper
def add_symmetric(matrix: Array, cov: Array, corner: int) -> None:
    """Add the symmetric part of `matrix` to the diagonal block of `cov` that starts at `corner`."""
    for i in range(len(matrix)):
        target = cov[corner + i, corner:]
        for j in range(len(matrix)):
            target[j] += 0.5 * (matrix[i, j] + matrix[j, i])


@helper
def add_outer(cov: Array, weight: float, left: Array, right: Array, size: int) -> None:
    for i in range(size):
        if left[i] != 0:
            add_scaled(cov[i], weight * left[i], right, size)


@helper
def write_total(cov: Array, diffuse: Array, rank: int, out: Array) -> None:
    """Write the leading block of `cov` + B'B."""
    for i in range(len(out)):
        for j in range(len(out)):
            out[i, j] = cov[i, j]
    for k in range(rank):
        add_outer(out, 1.0, diffuse[k], diffuse[k], len(out))


@helper
def write_variances(cov: Array, diffuse: Array, rank: int, out: Array) -> None:
    """Write the leading part of that sum's diagonal."""
    for i in range(len(out)):
        out[i] = cov[i, i]
    for k in range(rank):
        for i in range(len(out)):
            out[i] += diffuse[k, i] ** 2


@helper
def variance_of(cov: Array, diffuse: Array, rank: int, loading: Array) -> float:
    """The variance of `loading`'x."""
    total = 0.0
    for i in range(len(loading)):
        if loading[i] != 0:
            total += loading[i] * dot(cov[i], loading, len(loading))
    for k in range(rank):
        total += dot(diffuse[k], loading, len(loading)) ** 2
    return total


@helper
def has_settled(current: Array, previous: Array) -> bool:
    """Whether two covariances agree to rounding, whatever the units of each entry."""
    for i in range(len(previous)):
        for j in range(i + 1):
            change = current[i, j] - previous[i, j]
            if change != 0 and not abs(change / current[i, i] * (change / current[j, j])) < _SETTLED**2:
                return False
    return True


@helper
def split_diffuse(P0: Array, cov: Array, diffuse: Array) -> int:
    """Move what Cholesky's method safely can from `cov`, which holds P0, into rows; count them."""
    n, rank = len(P0), 0
    for i in range(n):
        if cov[i, i] > _DEPENDENT * abs(P0[i, i]):
            root = math.sqrt(cov[i, i])
            for j in range(n):
                diffuse[rank, j] = cov[i, j] / root
            add_outer(cov, -1.0, diffuse[rank], diffuse[rank], n)
            for j in range(n):
                cov[i, j] = cov[j, i] = 0.0
            rank += 1
    return rank


@helper
def merge_diffuse(cov: Array, diffuse: Array, rank: int) -> int:
    """Fold into `cov` the rows that no longer dwarf it; return how many are left."""
    n, kept = len(diffuse), 0
    for k in range(rank):
        large = False
        for i in range(n):
            large |= diffuse[k, i] ** 2 > _HARMLESS * cov[i, i]
            diffuse[kept, i] = diffuse[k, i]
        if large:
            kept += 1
        else:
            add_outer(cov, 1.0, diffuse[k], diffuse[k], n)
    return kept


@helper
def variance_floor(cov: Array, diffuse: Array, rank: int, loading: Array) -> float:
    """The innovation variance that cannot be told from zero, given the terms that sum to it."""
    total = 0.0
    for i in range(len(loading)):
        variance = abs(cov[i, i])
        for k in range(rank):
            variance += ROUNDING * diffuse[k, i] ** 2
        total += loading[i] ** 2 * variance
    return ROUNDING * total


@helper
def _gather(diffuse: Array, rank: int, loading: Array, size: int) -> float:
    """Rotate the rows, keeping B'B, until the observation sees only the last; return what it sees."""
    last = diffuse[rank - 1]
    seen = dot(last, loading, size)
    for k in range(rank - 1):
        other = dot(diffuse[k], loading, size)
        if other != 0:
            length = math.hypot(seen, other)
            cos, sin = seen / length, other / length
            for i in range(size):
                last[i], diffuse[k, i] = (
                    cos * last[i] + sin * diffuse[k, i],
                    cos * diffuse[k, i] - sin * last[i],
                )
            seen = length
    return seen


@helper
def condition(
    cov: Array, diffuse: Array, rank: int, loading: Array, size: int, gain: Array
) -> tuple[float, int]:
    """Condition the first `size` entries on `loading`'x. Writes the gain; returns z'Pz and the rank."""
    for j in range(size):
        gain[j] = 0.0
    for i in range(size):
        if loading[i] != 0:
            add_scaled(gain, loading[i], cov[i], size)
    finite = dot(gain, loading, size)
    seen = _gather(diffuse, rank, loading, size) if rank else 0.0
    variance = finite + seen * seen
    precision = 1 / variance
    last = diffuse[max(rank - 1, 0)]
    absorbed = rank > 0 and seen * seen > finite
    add_outer(cov, -precision if absorbed else -1 / finite, gain, gain, size)
    if absorbed:
        # The row's own b b' has been cancelled by hand.
        add_outer(cov, finite * precision, last, last, size)
        add_outer(cov, -seen * precision, last, gain, size)
        add_outer(cov, -seen * precision, gain, last, size)
    if seen == 0:
        for j in range(size):
            gain[j] *= precision
    else:
        shrink = math.sqrt(finite * precision)
        for j in range(size):
            gain[j], last[j] = (
                (gain[j] + seen * last[j]) * precision,
                (last[j] - gain[j] * seen / finite) * shrink,
            )
    return variance, rank - absorbed


@helper
def load(C: Array, loadings: Array) -> None:
    """Write [C, I]: how each component of y reads the state and the noise."""
    p, n = C.shape
    for i in range(p):
        for j in range(n):
            loadings[i, j] = C[i, j]
        loadings[i, n + i] = 1.0
