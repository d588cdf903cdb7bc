"""The way down from a `Call` to a transport: `entry`, `autograd`, and then `operators`."""
