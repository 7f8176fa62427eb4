"""The artifact store, and file system access, checksums and locks for it."""
