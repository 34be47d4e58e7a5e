"""What each engine's settings are, and how a variant is rendered for a trial and exported."""
