"""PMH for panels of many series, at a cost in proportion to their number."""
