"""Model inputs and the decision rule, for any back end."""
