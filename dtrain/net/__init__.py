"""Channels and messages. Every use of Dask's connections and handlers, which lie beneath its public API, is here."""
