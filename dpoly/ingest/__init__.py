"""From the rows that a reader gives to a store, in this process or on a cluster."""
