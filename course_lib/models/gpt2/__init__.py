"""GPT-2's forward pass, arranged so that nothing is computed twice. transformers loads it."""
