"""Makes the calls and checks them. With `job`, the only part of the sweep that touches a back end."""
