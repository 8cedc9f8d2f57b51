# Usage: Rscript stochvol.R WORKLOAD DRAWS FOLDER SEED.
# Reads y.txt; writes draws.txt and prints seconds and version.
if (!suppressMessages(require(stochvol))) quit(status = 3)
arguments <- commandArgs(trailingOnly = TRUE)
draws <- as.integer(arguments[2])
y <- scan(file.path(arguments[3], "y.txt"), quiet = TRUE)

priors <- switch(arguments[1],
  # A standard half-normal sigma has a Gamma(1/2, 1/2) square.
  w2 = specify_priors(mu = sv_normal(0, 2), phi = sv_beta(20, 1.5), sigma2 = sv_gamma(0.5, 0.5)),
  pound_dollar = specify_priors(
    mu = sv_normal(0, sqrt(10)), phi = sv_beta(20, 1.5), sigma2 = sv_inverse_gamma(2.5, 0.025)
  )
)

set.seed(as.integer(arguments[4]))
# The default mixture approximation is left uncorrected, which is stochvol at its fastest.
clock <- system.time(
  fit <- svsample(y, draws = draws, burnin = draws %/% 20, priorspec = priors, keeptime = "last", quiet = TRUE)
)
parameters <- as.matrix(para(fit))[, c("mu", "phi", "sigma")]
write.table(parameters, file.path(arguments[3], "draws.txt"), row.names = FALSE, col.names = FALSE)
cat(clock[["user.self"]] + clock[["sys.self"]], format(packageVersion("stochvol")))
