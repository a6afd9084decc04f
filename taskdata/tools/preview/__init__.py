"""The page that `taskdata preview` writes."""
