"""Proposals that follow the gradient of the approximate posterior, and their warm-up."""
