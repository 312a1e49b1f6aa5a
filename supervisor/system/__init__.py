"""This package has what any daemon needs: files, a log, a control socket and systemd."""
