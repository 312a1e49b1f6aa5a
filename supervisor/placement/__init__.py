"""Which of the free devices a container had best get."""
