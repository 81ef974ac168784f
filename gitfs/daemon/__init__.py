"""The daemon: the control socket, and all that it keeps track of."""
