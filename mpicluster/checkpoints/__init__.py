"""`checkpoint`: results that are stored, and reused for as long as they are true."""
