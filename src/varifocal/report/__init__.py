"""The page that shows why a detector fails."""
