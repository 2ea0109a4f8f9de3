"""What a chat means: its request, its prompt and its answer. HTTP, the SDK and batch files share it."""
