"""From recorded rollouts to the pages of rows that readers get."""
