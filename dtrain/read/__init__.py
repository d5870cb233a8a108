"""Tables, Dask collections and files, turned into batches."""
