"""GPT-2 writing free text, where responses can be sampled and scored but not listed."""
