"""The `latentserve` command line."""
