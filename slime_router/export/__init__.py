"""From recorded rollouts to what trainers read: rows, pages, files, batches, and a check of their logprobs."""
