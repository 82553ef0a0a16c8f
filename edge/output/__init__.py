"""Result writers and the HTML report."""
