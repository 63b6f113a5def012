"""A tiny real job that tests a site.

On the login host, `examination` submits a `trial`, and `checks` judges what it found. In the job,
`probe` takes the place of the cluster, and starts `ranks` with the cluster's own launcher.
"""
