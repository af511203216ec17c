"""Calls the app's code: resolves a handler, composes its middleware, invokes it and enforces its timeout."""
