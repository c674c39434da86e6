"""The `middlegan` command: its subcommands, exit codes and process set-up."""
