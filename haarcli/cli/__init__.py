"""The `haar` command: each subcommand's module parses arguments, calls the library and prints."""
