"""`trueup serve`: the JSON routes, and the page that uses them."""
