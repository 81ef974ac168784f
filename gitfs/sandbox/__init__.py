"""One rollout's overlay: its back ends, and reading or copying what the rollout wrote."""
