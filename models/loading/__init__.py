"""From files to one rank's tensors: checkpoints, weight formats and dummy weights."""
