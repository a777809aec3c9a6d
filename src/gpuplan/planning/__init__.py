"""The planners: a problem in, a checked plan out."""
