import signal


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports would print a traceback.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # ./serve blocks it while Python starts.
    from launcher.cli import main as command_line

    command_line.main()


if __name__ == "__main__":
    main()
