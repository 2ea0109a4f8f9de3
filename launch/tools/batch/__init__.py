"""`latentserve generate --input`: a file of prompts to a file of results."""
