"""What any daemon needs of its host: files, a log, a control socket and systemd."""
