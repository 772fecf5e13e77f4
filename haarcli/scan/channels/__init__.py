"""The backend for fern views: pixel comparisons on aggregated channel features."""
