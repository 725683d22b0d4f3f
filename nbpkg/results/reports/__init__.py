"""From a notebook to one HTML file that needs no network."""
