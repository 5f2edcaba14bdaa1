"""Pure functions of one block of rows. Their results add up over the blocks."""
