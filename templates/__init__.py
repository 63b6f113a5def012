"""The Jinja templates, installed as mpicluster.templates."""
