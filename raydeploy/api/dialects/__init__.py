"""The request and reply formats that clients speak."""
