"""Describe a large linear Gaussian model by its matrices, which are too large to lower entry by entry."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.model.describe import Setting, describe
from pmc_smc.model.description import (
    Description,
    Whole,
)
from pmc_smc.model.graphs import Graphs, shape_of
from pmc_smc.model.parameters import Input
from pmc_smc.symbolic.expr import Source


@dataclass(frozen=True)
class Matrices:
    """A linear Gaussian model as whole arrays, named as in `LinearSystem`. Those over time are covariates."""

    values: Mapping[str, Variable]
    over_time: Collection[str]
    is_flat: np.ndarray

    def describe(self, graphs: Graphs, setting: Setting) -> tuple[Description, list[Variable]]:
        """As `describe`, which sees a blank model of the same size, and any derived quantities."""
        if setting.accumulate:
            raise ValueError("A linear model of this size takes no `accumulate`. Put zeros in `A` instead.")
        p, n = shape_of(self.values["C"])[-2:]
        zeros, noise = [pt.constant(np.zeros(n))], [pm.Normal.dist(shape=p)]
        graphs = replace(
            graphs, initial=zeros, transition=zeros, observation=noise, proposal=[], lookahead=[]
        )
        blank, values = describe(graphs, setting)
        shapes = {"c": (n,), "m0": (n,), "d": (p,), "C": (p, n), "R": (p, p)}
        wholes, parameters = {}, list(blank.parameters)
        for name, value in self.values.items():
            shape = shapes.get(name, (n, n))
            if name in self.over_time:
                wholes[name] = Whole(Source.COVARIATE, setting.covariates[name].column, shape)
            else:
                wholes[name] = Whole(Source.PARAMETER, sum(known.size for known in parameters), shape)
                parameters.append(Input(shape, False, wholes[name].column))
                values.append(value)
        diffuse = tuple(np.flatnonzero(self.is_flat).tolist())
        return replace(
            blank, parameters=tuple(parameters), observation=None, diffuse=diffuse, matrices=wholes
        ), values
