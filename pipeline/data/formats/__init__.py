"""From bytes to records: text, JSON, tables and documents."""
