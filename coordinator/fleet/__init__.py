"""Finding agents, holding them, and sharing work among them."""
