"""All message text, the store of records, and the reports."""
