"""Language models. This is the only package that knows transformers and Hugging Face."""
