"""`python -m crl_lightning` is `crl`."""

from crl_lightning.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
