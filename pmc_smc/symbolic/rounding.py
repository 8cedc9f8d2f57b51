"""Keep rounding from raising a likelihood.

It would make a false peak, far out in the parameters, which a heavy-tailed proposal finds and never leaves.
"""

from pmc_smc.symbolic.expr import BOOLEAN, ZERO, Expr, Source, total, walk, where

# Of a fitted proposal, relative to the state. The weights of a finer one would be those of unrounded states.
FINEST_SPREAD = 1e-10
_HARMLESS = 1e9  # A log gamma below this is good to 1e-6.
_RELATIVE_ERROR = 2e-15


def less_rounding(log_density: Expr) -> Expr:
    """The log density, less a bound on the error of its large log gammas, unless of the data alone.

    A Student t with 1e16 degrees of freedom, or a beta-binomial as concentrated, is a difference of those.
    """
    excess: dict[Expr, Expr] = {}
    for node in walk([log_density]):
        inner = [excess[arg] for arg in node.args]
        if node.op == "gammaln" and node.sources - {Source.DATA}:
            excess[node] = where(node > _HARMLESS, node - _HARMLESS, 0)
        elif node.op == "where":
            excess[node] = where(node.args[0], *inner[1:])
        else:
            excess[node] = ZERO if node.op in BOOLEAN else total(inner)
    return log_density - _RELATIVE_ERROR * excess[log_density]
