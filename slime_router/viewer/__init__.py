"""What the viewer shows. It is made by the same code as the rows, from a router or from a data folder."""
