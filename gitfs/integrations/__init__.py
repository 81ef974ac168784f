"""Adapters for trainers and agents. Each imports its framework in its own module."""
