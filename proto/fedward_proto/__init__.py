"""The messages between server and sites, and the Flower link that carries them."""
