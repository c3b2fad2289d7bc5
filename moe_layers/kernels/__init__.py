"""The back ends, and the one place that picks, builds and checks them."""
