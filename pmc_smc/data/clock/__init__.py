"""The times of the rows, the steps between them, and covariates on a clock of their own."""
