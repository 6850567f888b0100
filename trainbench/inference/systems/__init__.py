"""The built-in systems under test (SUTs), and the starting and stopping of a user's server."""
