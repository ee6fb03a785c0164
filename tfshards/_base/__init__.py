"""What every other package uses: errors and logs."""
