"""Views of an installation, from its database, switch and heartbeats. Nothing here calls the cluster."""
