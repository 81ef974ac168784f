"""Bare repositories on local disk, and the history packs cut from them."""
