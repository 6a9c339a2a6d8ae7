"""From documents to records, as a client of a gateway; and measuring and reviewing those records."""
