# Installed with mpicluster. With it, Client(address) finds the keys of your own clusters.
distributed:
  client:
    security-loader: mpicluster.driver.by_address.security
