"""What every task shares: its life cycle, its commit protocol, its events and the services of its worker."""
