"""An API replica's counters, and their Prometheus text."""
