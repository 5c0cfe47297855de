"""The libraries under test. Each is a folder that declares its traits and makes its calls."""
