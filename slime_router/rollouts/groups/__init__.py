"""Which rollouts are compared with each other, and the advantages that follow."""
