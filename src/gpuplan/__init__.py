"""Plans a shared GPU cluster, so that jobs fill inference's valleys without hurting it."""
