# This machine.
kind: local
