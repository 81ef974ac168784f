"""The benchmark: gitfs beside its peers, in one run. docs/performance.md describes the method."""
