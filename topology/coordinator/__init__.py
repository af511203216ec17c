"""The one task of an app that reads the control topic: it answers commands and supervises jobs."""
