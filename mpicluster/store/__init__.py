"""One cluster's folder, and the list of clusters."""
