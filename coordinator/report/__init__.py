"""Everything that is written out: `analysis` finds, `compose` lays out, `render` formats, and `export` writes."""
