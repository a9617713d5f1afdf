"""The `occfm` command: one module for each subcommand, wiring only."""
