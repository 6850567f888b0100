"""Running LoadGen tests against a system under test (SUT), and judging them."""
