"""What `slime-router bench` runs. Installed as `slime_router.benchmarks`, so its imports of itself are relative."""
