"""Files on disks and in object stores, by their URLs."""
