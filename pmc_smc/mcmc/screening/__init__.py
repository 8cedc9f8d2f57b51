"""PMH for costly filters: search and propose on the moment filter, and spend filter runs on correcting it."""
