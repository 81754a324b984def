"""The HTTP side: routes, request parsing, and the path of tokens back to the client."""
