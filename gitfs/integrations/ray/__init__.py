"""`prefetch` and `lookahead` for every node of a Ray cluster, with one download from the origin."""

from gitfs.integrations.ray.calls import bring, lookahead, prefetch

__all__ = ["bring", "lookahead", "prefetch"]
