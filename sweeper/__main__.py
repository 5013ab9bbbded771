from sweeper import cli, imports


def main() -> None:
    imports.own_process = True
    cli.main(prog_name="sweeper")


if __name__ == "__main__":
    main()
