"""What every op builds on: the declaration, configs, arrays, launches and GPU facts."""
