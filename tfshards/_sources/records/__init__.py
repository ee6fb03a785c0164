"""Files of records: the source that reads them, and what their formats share."""
