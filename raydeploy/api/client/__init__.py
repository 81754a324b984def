"""An API replica's client of the engines, and of the other API replicas."""
