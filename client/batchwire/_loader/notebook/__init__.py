"""How a `Batch` shows itself in a notebook. `table` writes the HTML, and `pictures` makes its thumbnails."""
