"""What a trainer does with rows: files in its format, batches, and a check of their logprobs."""
