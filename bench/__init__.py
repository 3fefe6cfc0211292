"""runutils beside its peers. Run it with `./dev just bench`."""
