"""Turns documents and analyses into each format. A renderer escapes text, and decides nothing about the answer."""
