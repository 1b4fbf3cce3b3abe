"""Each container lists a source's columns, and reads them on demand."""
