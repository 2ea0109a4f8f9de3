"""One file for each model family: its config, and how its layers are built from a checkpoint's names."""
