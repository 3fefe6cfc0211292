"""What the tests share. The fixture runner imports this package, so it stays empty."""
