"""What every other part uses: errors, units, files, states and notices."""
