"""Labels, from a row's cell to the classes or the numbers that a head learns."""
