"""The one FUSE mount: its keeper, its workers, and the state that outlives both."""
