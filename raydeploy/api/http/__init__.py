"""The HTTP server: routes, keys, limits, errors and streamed responses."""
