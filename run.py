"""Render video with sound from MiniMax-H3 or FastH3. Installed, this is the command `h3run`; see `--help`."""

import sys


def main() -> int:
    from pipelines.command_line import Command

    return Command(sys.argv[1:]).run()


if __name__ == "__main__":
    sys.exit(main())
