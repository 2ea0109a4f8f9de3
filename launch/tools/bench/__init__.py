"""`latentserve bench`: generated checkpoints, workloads and the report."""
