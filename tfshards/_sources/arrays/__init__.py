"""Arrays on disk: numpy's files, memmaps, kNN datastores and HDF5."""
