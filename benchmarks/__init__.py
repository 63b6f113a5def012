"""mpicluster beside its peers, on the test site. See docs/performance.md."""
