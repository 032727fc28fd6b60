"""Between text and tokens. The `tokenizers` library does the work."""
