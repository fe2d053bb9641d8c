"""Work that names no key and no PE: a dispatcher that places it, and the executor on top."""
