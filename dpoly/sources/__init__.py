"""Data sets as pieces of rows, wherever their arrays live, and how those pieces become blocks."""
