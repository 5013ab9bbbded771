"""The entry point of the `sweeper` command."""

from sweeper import cli, imports


def main() -> None:
    imports.is_command_line = True
    cli.main(prog_name="sweeper")


if __name__ == "__main__":
    main()
