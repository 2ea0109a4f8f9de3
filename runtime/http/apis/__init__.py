"""The APIs. Each turns its body into the one chat request, and the answer back into its own form."""
