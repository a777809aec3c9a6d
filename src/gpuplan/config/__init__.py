"""Settings and problem files, validated."""
